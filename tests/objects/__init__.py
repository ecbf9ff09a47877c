"""Tests of storing and transferring files."""
