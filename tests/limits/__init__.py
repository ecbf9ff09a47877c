"""Tests of the limits that the manual states, and of a node under a flood."""
