"""A member's side. Start at `startup`, which takes a seat and puts the other parts together.

- `member` is the public `Member`, and sends its envelopes.
- `owner` puts questions to the owner, and has the key that answers them.
- `client` makes the requests to the host.
- `sources` follows the host's log and its mirror, and so knows the state.
"""
