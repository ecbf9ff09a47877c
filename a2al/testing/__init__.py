"""Whole nodes on an in-memory network, in real time or in virtual time; and checking a transport."""

from a2al.core.public_names import set_public_module
from a2al.testing._conformance import check_transport
from a2al.testing._network import Network
from a2al.testing._virtual_time import run

__all__ = ["Network", "check_transport", "run"]

set_public_module(__name__)
