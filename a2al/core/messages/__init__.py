"""Notes, chat and contacts: their formats, and the rules for sending and taking them."""
