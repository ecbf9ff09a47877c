"""A hub: the signaling server that tells registered nodes of calls, and copies signals between two ends."""

from collections import Counter
from urllib.parse import parse_qsl

from attrs import Factory, define, field, frozen

from a2al.core.addresses import Address, origin
from a2al.core.bounded import RateLimiter
from a2al.core.machine import Instant, Machine
from a2al.core.nat import signaling
from a2al.core.nat.signaling import Incoming, NoAgent, PunchRequest, Register, Registered
from a2al.core.nat.stun import Attribute, StunMessage

SOCKETS_MAX = 512  # half of the descriptors that a process commonly has
SOCKETS_PER_ORIGIN_MAX = 64
REGISTRANTS_MAX = 384  # so that there are always sockets left for calls
NAMES_PER_SOCKET_MAX = 1024
NAMES_PER_ORIGIN_MAX = 4096
NAMES_MAX = 65_536
NAME_MAX = 64
SESSION_MESSAGES_MAX = 128  # from each end
SESSION_BYTES_MAX = 65_536
OPENING_TIMEOUT_S = 5.0  # for a new socket to make its request
IDLE_TIMEOUT_S = 60.0  # between a registrant's messages
UNPAIRED_TIMEOUT_S = 30.0  # for the second end of a session to come
PAIRED_TIMEOUT_S = 60.0  # for the whole of a session that has both ends


@define(eq=False)
class HubSocket:
    """What a hub knows of one client's socket. The client either registers names or is in a session.

    The driver reads `deadline` and `partner`, and drops the socket when its deadline comes.
    """

    origin: str
    deadline: float
    names: set[str] = Factory(set)
    session_id: str | None = None
    call: Incoming | None = None  # which this socket is making
    partner: "HubSocket | None" = None
    early_messages: list[bytes] = Factory(list)  # sent before there was a partner
    messages_sent: int = 0
    bytes_sent: int = 0
    punch_limiter: RateLimiter = Factory(lambda: RateLimiter(per_s=10, burst=64))  # of those passed to it


@frozen
class SendMessage:
    """Send this WebSocket message to a client."""

    client: HubSocket
    message: bytes = field(repr=False)


@frozen
class CloseSocket:
    """Close a client's socket, once the messages for it have been sent."""

    client: HubSocket


class SignalingHub(Machine[SendMessage | CloseSocket]):
    """The state of a hub: which names are registered on which sockets, and who shares each session.

    Nothing proves a registration, so many sockets may register one name, and all are told of its calls.
    A squatter therefore cannot take a name's calls away by registering it.
    """

    def __init__(self) -> None:
        self._sockets_by_origin: Counter[str] = Counter()
        self._names_by_origin: Counter[str] = Counter()
        self._registrants: set[HubSocket] = set()
        self._registered: dict[str, list[HubSocket]] = {}  # by name
        self._unpaired: dict[str, HubSocket] = {}  # by session id
        self._socket_limiter = RateLimiter(per_s=20, burst=2 * SOCKETS_PER_ORIGIN_MAX)
        self._call_limiter = RateLimiter(per_s=2, burst=16)
        self._message_limiter = RateLimiter(per_s=500, burst=2 * NAMES_PER_ORIGIN_MAX)
        # The source of a datagram can be forged, so punches take nothing from the limits on calls.
        self._punch_limiter = RateLimiter(per_s=2, burst=16)
        self._all_punches_limiter = RateLimiter(per_s=200, burst=1000)
        self._outputs: list[SendMessage | CloseSocket] = []

    @property
    def deadline(self) -> float | None:
        """Always None. Each socket has a `deadline` of its own, which also bounds its TLS handshake."""
        return None

    def admit(self, origin: str, now: Instant) -> HubSocket | None:
        """Take a new TCP connection, or return None if it is over a limit and must be closed."""
        if self._sockets_by_origin.total() >= SOCKETS_MAX:
            return None
        if self._sockets_by_origin[origin] >= SOCKETS_PER_ORIGIN_MAX:
            return None
        if not self._socket_limiter.try_acquire(origin, now.mono):
            return None
        self._sockets_by_origin[origin] += 1
        return HubSocket(origin, now.mono + OPENING_TIMEOUT_S)

    def handle_request(self, client: HubSocket, target: str, now: Instant) -> int:
        """Take a client's request for a WebSocket, and return the HTTP status to answer with. 101 accepts."""
        path, _, query = target.partition("?")
        if path == "/signal":
            return self._accept_registrant(client, now.mono)
        if path == "/ice":
            return self._accept_into_session(client, dict(parse_qsl(query)), now.mono)
        return 404

    def handle_message(self, client: HubSocket, message: bytes, now: Instant) -> None:
        if client in self._registrants:
            self._take_registration(client, message, now.mono)
        else:
            self._forward(client, message)

    def handle_punch_request(self, request: StunMessage, source: Address, now: Instant) -> None:
        """Take a STUN request for a punch, and pass it to whoever has registered its callee.

        The hub itself sends nothing back, since the callee answers.
        """
        callee = request.attributes.get(Attribute.CALLEE, b"").decode(errors="replace")
        caller = request.attributes.get(Attribute.CALLER, b"").decode(errors="replace")
        if callee not in self._registered or not 0 < len(caller) <= NAME_MAX:
            return
        if not self._punch_limiter.try_acquire((origin(source), callee), now.mono):
            return
        if not self._all_punches_limiter.try_acquire(None, now.mono):
            return
        for registrant in self._registered[callee]:
            if registrant.punch_limiter.try_acquire(None, now.mono):
                self._send(registrant, PunchRequest(caller, callee, source, request.transaction))

    def handle_closed(self, client: HubSocket) -> None:
        """Forget a socket that has closed, and close its partner's."""
        # Subtracting a Counter also removes the origins that reach zero.
        self._sockets_by_origin -= Counter([client.origin])
        self._names_by_origin -= Counter({client.origin: len(client.names)})
        self._registrants.discard(client)
        for name in client.names:
            self._registered[name].remove(client)
            if not self._registered[name]:
                del self._registered[name]
        if client.session_id is not None and self._unpaired.get(client.session_id) is client:
            del self._unpaired[client.session_id]
        if client.partner:
            self._outputs.append(CloseSocket(client.partner))

    def drain(self, now: Instant) -> list[SendMessage | CloseSocket]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def _accept_registrant(self, client: HubSocket, now: float) -> int:
        if len(self._registrants) >= REGISTRANTS_MAX:
            return 503
        self._registrants.add(client)
        client.deadline = now + IDLE_TIMEOUT_S
        return 101

    def _accept_into_session(self, client: HubSocket, query: dict[str, str], now: float) -> int:
        """A caller names itself and its callee. A callee that answers names only the session."""
        session_id = query.get("room", "")  # the protocol's name for a session
        callee = query.get("target", "")
        caller = query.get("caller", "")
        if not session_id or (callee and not caller):
            return 400
        if max(len(session_id), len(callee), len(caller)) > NAME_MAX:
            return 400
        if callee and not self._call_limiter.try_acquire((client.origin, callee), now):
            return 429  # or one caller could fill all the slots that the callee has
        client.session_id = session_id
        if callee and callee not in self._registered:
            self._send(client, NoAgent())
            self._outputs.append(CloseSocket(client))
            return 101
        client.call = Incoming(session_id, caller, callee)
        for registrant in self._registered.get(callee, ()):
            self._send(registrant, client.call)
        self._pair(client, session_id, now)
        return 101

    def _pair(self, client: HubSocket, session_id: str, now: float) -> None:
        """Pair a client with the one that is waiting in its session, or have it wait."""
        if first := self._unpaired.pop(session_id, None):
            client.partner = first
            first.partner = client
            client.deadline = first.deadline = now + PAIRED_TIMEOUT_S
            self._outputs += [SendMessage(client, message) for message in first.early_messages]
        else:
            self._unpaired[session_id] = client
            client.deadline = now + UNPAIRED_TIMEOUT_S

    def _forward(self, client: HubSocket, message: bytes) -> None:
        client.messages_sent += 1
        client.bytes_sent += len(message)
        if client.messages_sent > SESSION_MESSAGES_MAX or client.bytes_sent > SESSION_BYTES_MAX:
            self._outputs.append(CloseSocket(client))
        elif client.partner:
            self._outputs.append(SendMessage(client.partner, message))
        else:
            client.early_messages.append(message)

    def _take_registration(self, client: HubSocket, message: bytes, now: float) -> None:
        client.deadline = now + IDLE_TIMEOUT_S
        if not self._message_limiter.try_acquire(client.origin, now):
            self._outputs.append(CloseSocket(client))
            return
        signal = signaling.decode(message)
        if not isinstance(signal, Register):
            return
        if signal.name not in client.names:
            if not self._may_register(client, signal.name):
                return
            self._register(client, signal.name)
        self._send(client, Registered())

    def _may_register(self, client: HubSocket, name: str) -> bool:
        return (
            len(name) <= NAME_MAX
            and len(client.names) < NAMES_PER_SOCKET_MAX
            and self._names_by_origin[client.origin] < NAMES_PER_ORIGIN_MAX
            and self._names_by_origin.total() < NAMES_MAX
        )

    def _register(self, client: HubSocket, name: str) -> None:
        client.names.add(name)
        self._names_by_origin[client.origin] += 1
        self._registered.setdefault(name, []).append(client)
        # The node may have moved, so that the notice of a waiting call went to a dead socket.
        for waiting in self._unpaired.values():
            if waiting.call and waiting.call.target == name:
                self._send(client, waiting.call)

    def _send(self, client: HubSocket, signal: signaling.Signal) -> None:
        self._outputs.append(SendMessage(client, signaling.encode(signal)))
