"""Tests of coalitions: their rules, their host and their members."""
