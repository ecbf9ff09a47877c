"""Tests of serving and calling: HTTP, streams, access rules and slow peers."""
