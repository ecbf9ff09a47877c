"""Publishing an agent's records and listings, and finding those of others."""
