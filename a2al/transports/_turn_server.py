"""A TURN server as its user describes it, and getting credentials for it."""

import base64
import hmac
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple, final
from urllib.parse import unquote, urlsplit

from attrs import asdict, field, frozen

from a2al.core import arguments
from a2al.core.addresses import Address, parse_address, parse_host
from a2al.core.json_depth import parse_json

TurnProtocol = Literal["udp", "tcp", "tls"]

HMAC_LIFETIME_S = 24 * 3600
ANSWER_BYTES_MAX = 65_536
TEXT_MAX = 500
_URL = re.compile(
    r"(turns?):(?://)?(\[[^\]]*\]|[\w.-]+)(:[0-9]+)?/?(?:\?transport=(udp|tcp))?", re.IGNORECASE
)
# Each run of separators is tried once, from its start.
_BETWEEN_URLS = re.compile(r"(?<![,;\s])[,;\s]++(?=turns?:)")
_URL_WITH_USER = re.compile(r"(turns?:)(?://)?([^:@]*):(.*)@([^@]*)", re.IGNORECASE)
_BAD_URL = (  # which does not repeat the URL, since it may have a password in it
    "That is not a TURN URL that can be used. Write it like "
    "turn:192.0.2.7:3478, turn:relay.example.org?transport=tcp or turns:relay.example.org:443, "
    "with the credentials apart."
)


@final
@frozen
class TurnServer:
    """A TURN server for `Node(turn=...)`, which relays datagrams where there is no direct path.

    Give exactly one of `password`, `secret` and `credential_url`.

    Attributes:
        url: Where it is, such as `turn:relay.example.org:3478`. A `turn:` URL tries UDP and then TCP, unless
            `?transport=` picks one. A `turns:` URL uses TLS.
        username: The user's name. A `password` needs one, and with a `secret` it is optional.
        password: A fixed password.
        secret: The server's shared secret, from which credentials are made for each allocation.
        credential_url: An HTTP or HTTPS URL that answers an empty POST with credentials. The answer is JSON
            with `username`, and `password` or `credential`.
        authorization: The value of the `Authorization` header for `credential_url`.

    Raises:
        ValueError: A URL or `authorization` is malformed, there is not exactly one kind of credentials, or
            `username` is missing or too long.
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
        endpoints(self)  # which checks the URL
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
    """Read the `turn` argument of a `Node`. A text is a URL with credentials: `turn:name:password@host`."""
    items: Iterable[object]
    if isinstance(given, str | None):  # which may list several, as it may come from the environment
        items = _BETWEEN_URLS.split(given.strip()) if given else []
    elif isinstance(given, Iterable) and not isinstance(given, dict):
        items = given
    else:
        items = [given]
    return [_turn_server(item) for item in items]


def _turn_server(given: object) -> TurnServer:
    if isinstance(given, TurnServer):
        return given
    if not isinstance(given, str):
        raise TypeError(
            f"`turn` takes URLs or `TurnServer(url, username=, password=)`, not {type(given).__name__}."
        )
    if found := _URL_WITH_USER.fullmatch(given.strip()):
        scheme, username, password, rest = found.groups()
        return TurnServer(scheme + rest, username=unquote(username), password=unquote(password))
    return TurnServer(given)


class TurnEndpoint(NamedTuple):
    """One way to reach a TURN server. The host of `address` may be a name."""

    protocol: TurnProtocol
    address: Address


def endpoints(server: TurnServer) -> list[TurnEndpoint]:
    """List the ways to reach a server, in the order to try them, or raise `ValueError` for a bad URL."""
    found = _URL.fullmatch(server.url.strip())
    if not found:
        raise ValueError(_BAD_URL)
    scheme, host, port, transport = found.groups(default="")
    tls = scheme.lower() == "turns"
    transport = transport.lower()
    if not port:
        port = ":5349" if tls else ":3478"
    # Six digits are enough to show that a port is too high, and `int` refuses very long text.
    if (tls and transport == "udp") or not 0 < int(port[1:7]) < 65536:
        raise ValueError(_BAD_URL)
    address = parse_address(host + port)
    if tls:
        return [TurnEndpoint("tls", address)]
    protocols: list[TurnProtocol] = ["udp", "tcp"]
    return [TurnEndpoint(protocol, address) for protocol in protocols if transport in ("", protocol)]


async def credentials(server: TurnServer, wall: float) -> tuple[str, str]:
    """Get a username and a password for a new allocation, or raise `OSError`."""
    if server.credential_url:
        return await _fetch_credentials(server)
    if server.secret:  # as coturn's `use-auth-secret` expects
        username = f"{int(wall) + HMAC_LIFETIME_S}:{server.username or 'a2al'}"
        digest = hmac.digest(server.secret.encode(), username.encode(), "sha1")
        return username, base64.b64encode(digest).decode()
    return server.username, server.password


async def _fetch_credentials(server: TurnServer) -> tuple[str, str]:
    # Imported here so that a node which never needs an HTTP client does not wait for one to load.
    from a2al.transports._http import request

    headers = {"Authorization": server.authorization} if server.authorization else {}
    status, body = await request("POST", server.credential_url, headers, b"", ANSWER_BYTES_MAX)
    if not 200 <= status < 300:
        raise OSError(f"its credential URL answered with status {status}")
    try:
        fields = parse_json(body)
        username = fields["username"]
        password = fields.get("password") or fields["credential"]
        if all(0 < len(text.encode()) <= TEXT_MAX for text in (username, password)):
            return username, password
    except (ValueError, LookupError, TypeError, AttributeError):  # any other shape of answer
        pass
    raise OSError("its credential URL did not answer with a JSON username and password")
