"""What a host and those who use it must agree on.

`GET /host`, `POST /host/stop`, and `api` and `token` in host.json are the same under every contract, so that
any release can find and stop any other.
"""

import hmac

CONTRACT = 2  # raise it when a proxy or a command of an earlier release could no longer work


def proof(token: str, api: str, nonce: str) -> str:
    """A host shows this before it is given the token, since any program may have taken a dead one's port."""
    return hmac.digest(token.encode(), f"{api} {nonce}".encode(), "sha256").hex()
