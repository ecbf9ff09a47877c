"""The only code that knows qh3, the QUIC library. It uses qh3's private parts, so an upgrade is a port.

Start at `engine`, which wraps one connection and reports the `events`. `handshake` adds mutual TLS, and
`retry` makes a dialler prove its address.

`reorder_buffer` keeps late packets from being taken for lost, and reads `packet_numbers` to do it.
`early_datagrams` does the same during the handshake. `key_usage` starts key updates.
"""
