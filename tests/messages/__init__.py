"""Tests of notes, chat, contacts and the mailboxes that keep mail for agents that are away."""
