"""A TURN server as its user describes it, and getting credentials for it."""

import base64
import hmac
import re
from collections.abc import Iterable
from typing import Literal, final
from urllib.parse import unquote, urlsplit

from attrs import asdict, field, frozen

from a2al.core import arguments
from a2al.core.addresses import Address, parse_address, parse_host

Protocol = Literal["udp", "tcp", "tls"]

HMAC_LIFETIME_S = 24 * 3600
ANSWER_BYTES_MAX = 65_536
TEXT_MAX = 500
_URL = re.compile(
    r"(turns?):(?://)?(\[[^\]]*\]|[\w.-]+)(:[0-9]+)?/?(?:\?transport=(udp|tcp))?", re.IGNORECASE
)
_BETWEEN = re.compile(r"(?<![,;\s])[,;\s]++(?=turns?:)")  # each run is tried once, from its start
_USER = re.compile(r"(turns?:)(?://)?([^:@]*):(.*)@([^@]*)", re.IGNORECASE)


@final
@frozen
class TurnServer:
    """A relay for `Node(turn=...)`, with one kind of credentials.

    They are `username` and `password`; or the server's shared `secret`, and any `username`; or a
    `credential_url` that answers a POST with them, which is sent `authorization` as that header.
    """

    url: str
    username: str = field(default="", kw_only=True)
    password: str = field(default="", kw_only=True, repr=False)
    secret: str = field(default="", kw_only=True, repr=False)
    credential_url: str = field(default="", kw_only=True, repr=False)
    authorization: str = field(default="", kw_only=True, repr=False)

    def __attrs_post_init__(self) -> None:
        for name, value in asdict(self).items():
            arguments.text(value, name)
        if not (self.authorization.isascii() and self.authorization.isprintable()):
            raise ValueError("`authorization` is a header's value: printable ASCII, with no line break.")
        ways(self)
        if [bool(self.password), bool(self.secret), bool(self.credential_url)].count(True) != 1:
            raise ValueError(
                f"The TURN server {self.url} needs exactly one of `password`, `secret` and `credential_url`."
            )
        if (self.password and not self.username) or len(self.username.encode()) > TEXT_MAX:
            raise ValueError(f"The TURN server {self.url} needs a `username` of up to {TEXT_MAX} bytes.")
        if self.credential_url and not re.match("https?://.", self.credential_url, re.IGNORECASE):
            raise ValueError(f"The `credential_url` of {self.url} must begin with https:// or http://.")
        if self.credential_url and not _has_plain_host(self.credential_url):
            raise ValueError(
                f"The `credential_url` of {self.url} needs a name, or an IP address with no padding zeros."
            )


def _has_plain_host(url: str) -> bool:
    """Whether the HTTP client would read the host as we do."""
    try:
        host = urlsplit(url).hostname or ""
        return ":" in host or parse_host(host) == host
    except ValueError:
        return False


def turn_servers(given: TurnServer | str | Iterable[TurnServer | str] | None) -> list[TurnServer]:
    """A text is a URL with static credentials in it: `turn:name:password@host`."""
    servers = []
    if isinstance(given, str | None):  # as it may come from the environment
        given = _BETWEEN.split(given.strip()) if given else []
    for one in given if isinstance(given, Iterable) and not isinstance(given, dict) else [given]:
        if isinstance(one, str):
            found = _USER.fullmatch(one.strip())
            user = {"username": unquote(found[2]), "password": unquote(found[3])} if found else {}
            one = TurnServer(found[1] + found[4] if found else one, **user)
        if not isinstance(one, TurnServer):
            raise TypeError(
                f"`turn` takes URLs or `TurnServer(url, username=, password=)`, not {type(one).__name__}."
            )
        servers.append(one)
    return servers


def ways(server: TurnServer) -> list[tuple[Protocol, Address]]:
    """How to reach it, in the order to try. The host may be a name."""
    found = _URL.fullmatch(server.url.strip())
    tls, asked = (found[1].lower() == "turns", (found[4] or "").lower()) if found else (False, "")
    if not found or (tls and asked == "udp") or not 0 < int((found[3] or ":1")[1:7]) < 65536:
        raise ValueError(  # which does not repeat it, since it may have a password in it
            "That is not a TURN URL that can be used. Write it like "
            "turn:192.0.2.7:3478, turn:relay.example.org?transport=tcp or turns:relay.example.org:443, "
            "with the credentials apart."
        )
    address = parse_address(found[2] + (found[3] or (":5349" if tls else ":3478")))
    protocols: list[Protocol] = ["tls"] if tls else ["udp", "tcp"]
    return [(protocol, address) for protocol in protocols if tls or asked in ("", protocol)]


async def credentials(server: TurnServer, wall: float) -> tuple[str, str]:
    """A username and a password for a new allocation, or `OSError`."""
    if server.credential_url:
        return await _fetch(server)
    if server.secret:
        username = f"{int(wall) + HMAC_LIFETIME_S}:{server.username or 'a2al'}"
        return username, base64.b64encode(
            hmac.digest(server.secret.encode(), username.encode(), "sha1")
        ).decode()
    return server.username, server.password


async def _fetch(server: TurnServer) -> tuple[str, str]:
    import json

    from a2al.transports._http import request

    headers = {"Authorization": server.authorization} if server.authorization else {}
    status, body = await request("POST", server.credential_url, headers, b"", ANSWER_BYTES_MAX)
    if not 200 <= status < 300:
        raise OSError(f"its credential URL answered with status {status}")
    try:
        fields = json.loads(body)
        pair = fields["username"], fields.get("password") or fields["credential"]
        if all(0 < len(text.encode()) <= TEXT_MAX for text in pair):
            return pair
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    raise OSError("its credential URL did not answer with a JSON username and password")
