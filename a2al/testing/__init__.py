"""Whole nodes on an in-memory network, in real time or in virtual time."""

from a2al.testing._network import Network
from a2al.testing._virtual_time import run

__all__ = ["Network", "run"]
