"""Tests of how we work with other implementations: a2ald, aioice, aioquic and our own last release."""
