"""AIDs, the keys that act for them, and the proofs that say so."""
