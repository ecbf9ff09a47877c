"""Tests of selling and buying tasks, and of paying for them."""
