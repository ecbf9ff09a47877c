"""Tools for tests: whole nodes on an in-memory network, virtual time, and a check for custom transports.

`Network` makes nodes that reach only each other, `run` calls a function with one in virtual time, and
`check_transport` tests a transport of your own. `as_caller` tests an app with no node at all.
`python -m a2al.testing` runs the library's simulator.
"""

# Start reading at `_network`. The other modules are:
#
#   _topology      computers, NAT routers and links, and the way that a datagram takes through them
#   _transport     a node's UDP and TCP on that topology
#   _turn          a TURN server on it
#   _virtual_time  `run`, and the event loops under it
#   _as_caller     `as_caller`
#   _conformance   `check_transport`
#   __main__       the simulator's command, whose scenarios are in `_simulator`

from a2al.core.public_names import set_public_module
from a2al.testing._as_caller import as_caller
from a2al.testing._conformance import check_transport
from a2al.testing._network import Network
from a2al.testing._virtual_time import run

__all__ = ["Network", "as_caller", "check_transport", "run"]

set_public_module(__name__)
