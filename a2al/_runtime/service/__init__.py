"""Serving and calling services: access rules, HTTP, raw streams and tunnels."""
