"""Every parser that we wrote, as a target for mutated input."""
