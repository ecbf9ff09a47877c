"""Tests of whole nodes under random faults, and of the simulator that runs them."""
