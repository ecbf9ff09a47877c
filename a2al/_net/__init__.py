"""The drivers that run the core's machines on a transport, and give the features streams to other agents.

Start at `pool` for a stream that we open, and at `stream_router` for one that a peer opens.

- `mux` owns the port, and sorts its datagrams between QUIC, the DHT and STUN.
- `quic` drives the QUIC endpoint, and `stream` lets a task wait on one of its streams.
- `pool` shares the connections that we dialled, and `dialler` makes new ones. `failures` words its errors.
- `stream_router` welcomes diallers, and hands each of their streams to a feature.
- `rpc` carries one request and one answer on a stream.
- `silence` bounds how long a closing node waits for the network.
- `dht` drives the DHT, and `seeds` finds the nodes to join it by.
- `dht_persistence` saves what the DHT learns, by the SQL in `node_state_sql`.
- `nat` has the drivers for hubs, hole punching and relays.
- `net_stack` passes the port and its three protocols around as one value.
"""
