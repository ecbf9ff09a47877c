"""Taking over the agents of an a2ald data folder, with their messages, rooms and files."""
