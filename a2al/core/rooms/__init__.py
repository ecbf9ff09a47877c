"""Rooms: signed entries, the graph that they form, who is a member, and how replicas are kept alike."""
