"""Agents' keys: their files, storing them, and rotating them."""
