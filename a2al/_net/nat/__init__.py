"""The drivers that get a node through NAT. What they do is decided by the machines of `a2al.core.nat`.

Start reading at `traversal`, which makes and answers calls.

- `traversal`: the node's signaling sessions, each of which runs a `Rendezvous`.
- `reachability`: follows changes of address and of route, and tells the hub client which hubs to use.
- `hub_client`: the links on which the node's agents are registered at hubs.
- `hub_server`: this node's own hub.
- `stun`: STUN on the node's port.
- `turn_client`: the node's relay.
- `websocket` and `tcp`: the connections that hubs and relays are reached over.
"""
