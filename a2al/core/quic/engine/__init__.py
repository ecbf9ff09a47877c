"""The only code that knows qh3, the QUIC library. It uses qh3's private parts, so an upgrade is a port.

Start at `engine`, which wraps one connection and reports the `events`. `handshake` adds mutual TLS, and
`retry` makes a dialler prove its address.
"""
