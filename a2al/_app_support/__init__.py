"""What the two applications, `a2al.tasks` and `a2al.coalition`, share with each other and with the node.

- `agent_internals` is their only way into an agent, beyond the public API.
- `canonical_json` reads and writes JSON that is signed or hashed.
- `http_service` calls an HTTP service at an AID or a URL, and retries while it is unavailable.
- `http_serving` has what the routes of a seller and of a coalition's host have in common.
- `url_client` keeps the connections to a URL alive between requests.
"""
