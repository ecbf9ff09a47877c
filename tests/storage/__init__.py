"""Tests of the data folder: its formats, lock, backups, damage and crashes."""
