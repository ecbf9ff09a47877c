"""The draft's rules, as a pure fold over the log. Hosts and members run this same code."""
