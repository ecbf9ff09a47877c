"""Traces, metrics and the request log."""
