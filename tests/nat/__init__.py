"""Tests of NAT traversal, in virtual time and in a lab of real routers."""
