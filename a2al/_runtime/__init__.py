"""`Node` and `Agent`, and a package for each of their features."""
