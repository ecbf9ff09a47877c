"""Tests of rooms, the logs that their members share."""
