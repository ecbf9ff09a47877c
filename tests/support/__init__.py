"""Real peers for the tests and benchmarks, and the network namespace that they run in."""
