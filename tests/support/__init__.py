"""Helpers for the tests and benchmarks: nodes, real peers, and the network namespaces that they run in."""
