"""Importing the agents of an a2ald data folder, with their messages, rooms and files.

`files` reads the folder. `messages` imports an agent with its contacts, chat and notes, and then `rooms`
imports its rooms and objects. This package sits above the features, and may use all of them.
"""
