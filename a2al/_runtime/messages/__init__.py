"""Notes, chat and contacts for one agent. `post.py` puts the parts together."""
