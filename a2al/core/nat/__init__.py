"""Reaching a node that is behind NAT: hubs, the punch, ICE and TURN."""
