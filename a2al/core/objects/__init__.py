"""Objects: files named by their hash, and the rules for fetching one."""
