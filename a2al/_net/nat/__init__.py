"""The drivers that get a node through NAT: hubs, signaling, STUN and TURN."""
