"""HTTP/1.1 as bytes in and bytes out, for the calls to an agent's service.

`reading` parses messages, and `writing` makes them. `heads` has the values that both use.
"""
