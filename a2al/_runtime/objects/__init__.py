"""Objects: the files that an agent holds, serving them, and fetching them."""
