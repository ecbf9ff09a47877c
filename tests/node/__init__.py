"""Tests of a node's life: its agents, identity, seeds, directory, restarts and shutdown."""
