"""NAT traversal: how a node behind NAT stays reachable, and how a caller opens a UDP path to it.

Such a node registers its agents at hubs, which are signaling servers. A caller asks a hub for the agent,
and the hub puts the two in a signaling session. There they exchange addresses, and then try to reach each
other directly, or through a TURN relay. Start reading at `rendezvous`.

- `rendezvous`: one attempt to open a path, and the hole punch that is part of it.
- `ice`: the other part, which tests every path and agrees on the best.
- `udp_punch`: a quicker punch between our own nodes, which is tried beside the session.
- `calls`: which hubs a caller tries, and which calls a callee answers.
- `hub`: the signaling server.
- `reachability`: when a node wants hubs, which ones it registers at, and what a change of address undoes.
- `udp_probe`: whether strangers can reach the node's port, and whether UDP is blocked.
- `turn`: an allocation on a relay.
- `signaling` and `stun`: the message formats.
- `kinds`: the kinds of NAT, and the addresses that a node can offer a peer.
"""
