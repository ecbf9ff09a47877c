"""A hub, as a machine: who is registered on which socket, and copying between the two sockets of a room."""

from collections import Counter
from urllib.parse import parse_qsl

from attrs import Factory, define, field, frozen

from a2al.core.bounded import RateLimiter
from a2al.core.nat import signaling
from a2al.core.nat.signaling import Incoming, NoAgent, Register, Registered

SOCKETS_MAX = 512  # half of the descriptors that a process commonly has
SOCKETS_PER_ORIGIN_MAX = 64
REGISTRARS_MAX = 384  # so that there is always room for calls
NAMES_PER_SOCKET_MAX = 1024
NAMES_PER_ORIGIN_MAX = 4096
NAMES_MAX = 65_536
NAME_MAX = 64
ROOM_MESSAGES_MAX = 128
ROOM_BYTES_MAX = 65_536
OPENING_S = 5.0
IDLE_S = 60.0
LONE_S = 30.0
PAIRED_S = 60.0


@define(eq=False)
class Client:
    """One socket. Its driver drops it at `deadline`."""

    origin: str
    deadline: float
    names: set[str] = Factory(set)
    room: str | None = None
    ring: Incoming | None = None
    partner: "Client | None" = None
    unheard: list[bytes] = Factory(list)
    messages: int = 0
    size: int = 0


@frozen
class SendMessage:
    guest: Client
    message: bytes = field(repr=False)


@frozen
class CloseSocket:
    """Close the socket, once what it was told has been sent."""

    guest: Client


class SignalingHub:
    """Nothing proves a registration, so a name may have many holders, and all are rung.

    A squatter therefore cannot take a name's calls away by registering it.
    """

    def __init__(self) -> None:
        self._sockets: Counter[str] = Counter()
        self._name_counts: Counter[str] = Counter()
        self._registrars: set[Client] = set()
        self._holders: dict[str, list[Client]] = {}
        self._waiting: dict[str, Client] = {}
        self._arrivals = RateLimiter(per_s=20, burst=2 * SOCKETS_PER_ORIGIN_MAX)
        self._rings = RateLimiter(per_s=2, burst=16)
        self._messages = RateLimiter(per_s=500, burst=2 * NAMES_PER_ORIGIN_MAX)
        self._outputs: list[SendMessage | CloseSocket] = []

    def drain(self) -> list[SendMessage | CloseSocket]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def admit(self, origin: str, now: float) -> Client | None:
        if self._sockets.total() >= SOCKETS_MAX or self._sockets[origin] >= SOCKETS_PER_ORIGIN_MAX:
            return None
        if not self._arrivals.spend(origin, now):
            return None
        self._sockets[origin] += 1
        return Client(origin, now + OPENING_S)

    def handle_request(self, guest: Client, target: str, now: float) -> int:
        """The HTTP status to answer with. 101 accepts."""
        path, _, query = target.partition("?")
        if path == "/signal":
            if len(self._registrars) >= REGISTRARS_MAX:
                return 503
            self._registrars.add(guest)
            guest.deadline = now + IDLE_S
            return 101
        if path != "/ice":
            return 404
        fields = dict(parse_qsl(query))
        room, callee, caller = (fields.get(key, "") for key in ("room", "target", "caller"))
        if not room or (callee and not caller) or max(map(len, (room, callee, caller))) > NAME_MAX:
            return 400
        if callee and not self._rings.spend((guest.origin, callee), now):
            return 429  # or one caller could fill all the places that the callee has
        guest.room = room
        if callee and callee not in self._holders:
            self._outputs += [SendMessage(guest, signaling.encode(NoAgent())), CloseSocket(guest)]
            return 101
        guest.ring = ring = Incoming(room, caller, callee)
        self._outputs += [SendMessage(one, signaling.encode(ring)) for one in self._holders.get(callee, ())]
        self._seat(guest, room, now)
        return 101

    def handle_message(self, guest: Client, message: bytes, now: float) -> None:
        if guest in self._registrars:
            guest.deadline = now + IDLE_S
            if not self._messages.spend(guest.origin, now):
                self._outputs.append(CloseSocket(guest))
            elif isinstance(word := signaling.decode(message), Register) and self._register(guest, word.name):
                self._outputs.append(SendMessage(guest, signaling.encode(Registered())))
            return
        guest.messages, guest.size = guest.messages + 1, guest.size + len(message)
        if guest.messages > ROOM_MESSAGES_MAX or guest.size > ROOM_BYTES_MAX:
            self._outputs.append(CloseSocket(guest))
        elif guest.partner:
            self._outputs.append(SendMessage(guest.partner, message))
        else:
            guest.unheard.append(message)

    def handle_closed(self, guest: Client) -> None:
        self._sockets -= Counter([guest.origin])
        self._name_counts -= Counter({guest.origin: len(guest.names)})
        self._registrars.discard(guest)
        for name in guest.names:
            self._holders[name].remove(guest)
            if not self._holders[name]:
                del self._holders[name]
        if guest.room is not None and self._waiting.get(guest.room) is guest:
            del self._waiting[guest.room]
        if guest.partner:
            self._outputs.append(CloseSocket(guest.partner))

    def _seat(self, guest: Client, room: str, now: float) -> None:
        if first := self._waiting.pop(room, None):
            guest.partner, first.partner = first, guest
            guest.deadline = first.deadline = now + PAIRED_S
            self._outputs += [SendMessage(guest, message) for message in first.unheard]
        else:
            self._waiting[room], guest.deadline = guest, now + LONE_S

    def _register(self, guest: Client, name: str) -> bool:
        if name not in guest.names:
            full = len(guest.names) >= NAMES_PER_SOCKET_MAX or self._name_counts.total() >= NAMES_MAX
            if full or self._name_counts[guest.origin] >= NAMES_PER_ORIGIN_MAX or len(name) > NAME_MAX:
                return False
            guest.names.add(name)
            self._name_counts[guest.origin] += 1
            # It may have moved, so that the first ring went to a dead socket.
            rings = (
                other.ring for other in self._waiting.values() if other.wake and other.wake.target == name
            )
            self._outputs += [SendMessage(guest, signaling.encode(ring)) for ring in rings]
            self._holders.setdefault(name, []).append(guest)
        return True
