"""Rooms: each agent's replicas, the streams that keep them alike, and what users see of them."""
