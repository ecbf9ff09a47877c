"""Drivers that run the core's machines on a transport; dialling; and the pool of connections."""
