"""Whole nodes through a storm of faults, in virtual time. The seed picks everything."""
