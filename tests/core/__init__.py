"""Tests of the sans-I/O core. They open no socket, so they need neither a2ald nor a network namespace."""
