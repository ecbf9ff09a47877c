"""Tests of the public API as a whole: its names, its arguments, cancellation and the blocking wrappers."""
