"""An allocation on a TURN server (RFC 8656), as a machine. Datagrams travel in Send and Data indications."""

import hashlib
from contextlib import suppress
from random import Random

from attrs import Factory, define

from a2al.core.addresses import Address, Scope, may_follow
from a2al.core.errors import Malformed
from a2al.core.machine import earliest
from a2al.core.nat import stun
from a2al.core.nat.stun import Attribute, Kind, Message, Method

LIFETIME_S = 600
REFRESH_S = 20.0  # far sooner than the allocation needs, to hold a NAT open and to notice a dead link
TIMEOUT_S = 8.0
RESEND_S = 0.2
PERMISSION_RENEWAL_S = 200.0  # each lasts 300 s
PERMISSIONS_MAX = 1024
WAITING_MAX = 8  # datagrams for one host, until it is permitted
CHALLENGES_MAX = 3
_UDP = b"\x11\0\0\0"
_UNAUTHORIZED, _STALE_NONCE = 401, 438


@define
class _Request:
    method: Method
    attributes: stun.Attributes
    timeout_s: float
    asked_at: float
    challenges: int = 0
    is_signed: bool = False
    frame: bytes = b""
    resend_at: float | None = None


@define
class _Permission:
    asked_at: float
    used_at: float
    granted: bool = False
    waiting: list[bytes] = Factory(list)


class Allocation:
    """It has an `address` once the server has given one, and is over once it has a `failure`.

    The server's first answer must come within `patience_s`. Over a `reliable` link nothing is sent twice.
    """

    def __init__(
        self, username: str, password: str, random: Random, now: float, *, reliable: bool, patience_s: float
    ) -> None:
        self.address: Address | None = None
        self.failure: str | None = None
        self._username = username.encode()
        self._password = password.encode()
        self._random = random
        self._reliable = reliable
        self._challenge: dict[int, bytes] = {}
        self._key: bytes | None = None
        self._requests: dict[bytes, _Request] = {}
        self._permissions: dict[str, _Permission] = {}
        self._frames: list[bytes] = []
        self._heard_at = now
        self._refresh_at: float | None = None
        self._indications = random.getrandbits(64)
        wish: stun.Attributes = {
            Attribute.REQUESTED_TRANSPORT: _UDP,
            Attribute.LIFETIME: LIFETIME_S.to_bytes(4),
        }
        self._ask(_Request(Method.ALLOCATE, wish, patience_s, now), now)

    @property
    def deadline(self) -> float | None:
        timers = [at for r in self._requests.values() for at in (r.resend_at, r.asked_at + r.timeout_s)]
        return earliest(self._refresh_at, *timers)

    def wrap(self, datagrams: list[bytes], address: Address, now: float) -> list[bytes]:
        """The frames that carry these to a peer. The first few for a new host wait for its permission."""
        frames = [self._indicate(datagram, address) for datagram in datagrams]
        if (permission := self._permissions.get(address[0])) is None:
            if len(self._permissions) >= PERMISSIONS_MAX:
                del self._permissions[
                    min(self._permissions, key=lambda host: self._permissions[host].used_at)
                ]
            permission = self._permissions[address[0]] = _Permission(now, now)
            self._permit(address[0], now)
        permission.used_at = now
        if permission.granted:
            return frames
        permission.waiting = [*permission.waiting, *frames][-WAITING_MAX:]
        return []

    def probe(self, now: float, timeout_s: float = TIMEOUT_S) -> None:
        """Ask for a sign of life, and fail without one."""
        if self.address:
            self._ask(
                _Request(Method.REFRESH, {Attribute.LIFETIME: LIFETIME_S.to_bytes(4)}, timeout_s, now), now
            )

    def farewell(self) -> bytes:
        """The frame that frees the allocation."""
        return self._encode(Method.REFRESH, self._transaction(), {Attribute.LIFETIME: bytes(4)})

    def handle_frame(self, frame: bytes, now: float) -> tuple[bytes, Address] | None:
        """Return the datagram that it carries, if any, and who sent that."""
        with suppress(Malformed):
            message, self._heard_at = stun.decode(frame), now
            if (message.method, message.kind) == (Method.DATA, Kind.INDICATION):
                return message.attributes.get(Attribute.DATA, b""), message.address(Attribute.PEER_ADDRESS)
            if request := self._requests.get(message.transaction):
                self._handle_answer(request, message, now)
        return None

    def drain(self, now: float) -> list[bytes]:
        """The frames to send. Call it after each input, and at `deadline`."""
        for transaction, request in list(self._requests.items()):
            if now >= request.asked_at + request.timeout_s:
                del self._requests[transaction]
                if request.method is Method.ALLOCATE or self._heard_at <= request.asked_at:
                    self.failure = f"it did not answer in {request.timeout_s:g} s"
            elif request.resend_at is not None and now >= request.resend_at:
                request.resend_at = now + max(RESEND_S, now - request.asked_at)
                self._frames.append(request.frame)
        if self._refresh_at is not None and now >= self._refresh_at:
            self._refresh_at = now + REFRESH_S
            self.probe(now)
            self._renew_permissions(now)
        frames, self._frames = self._frames, []
        return frames

    def _handle_answer(self, request: _Request, answer: Message, now: float) -> None:
        if answer.kind == Kind.SUCCESS:
            if request.is_signed and self._key and not answer.is_signed_by(self._key):
                return
            self._handle_success(request, answer, now)
        elif answer.error_code in (_UNAUTHORIZED, _STALE_NONCE):
            refused = request.is_signed and answer.error_code == _UNAUTHORIZED
            if refused or request.challenges >= CHALLENGES_MAX:
                self.failure = "it refused the credentials"
            else:
                self._take_challenge(answer)
                self._ask(
                    _Request(request.method, request.attributes, TIMEOUT_S, now, request.challenges + 1), now
                )
        elif request.method is not Method.CREATE_PERMISSION:  # a forbidden host costs only that host
            self.failure = f"it answered with error {answer.error_code}"
        del self._requests[answer.transaction]

    def _handle_success(self, request: _Request, answer: Message, now: float) -> None:
        if request.method is Method.ALLOCATE:
            if not may_follow(address := answer.address(Attribute.RELAYED_ADDRESS), Scope.MACHINE):
                raise Malformed("the relay's address is no place")
            self.address, self._refresh_at = address, now + REFRESH_S
        peer = request.attributes.get(Attribute.PEER_ADDRESS)
        if isinstance(peer, tuple) and (permission := self._permissions.get(peer[0])):
            self._frames += permission.waiting
            permission.granted, permission.waiting = True, []

    def _take_challenge(self, answer: Message) -> None:
        for attribute in (Attribute.REALM, Attribute.NONCE):
            self._challenge[attribute] = answer.attributes.get(
                attribute, self._challenge.get(attribute, b"")
            )[:763]
        self._challenge[Attribute.USERNAME] = self._username
        secret = b":".join([self._username, self._challenge[Attribute.REALM], self._password])
        self._key = hashlib.md5(secret, usedforsecurity=False).digest()

    def _renew_permissions(self, now: float) -> None:
        for host, permission in list(self._permissions.items()):
            if not permission.granted:
                if now >= permission.asked_at + TIMEOUT_S:
                    del self._permissions[host]
            elif now >= permission.used_at + PERMISSION_RENEWAL_S:
                del self._permissions[host]
            elif now >= permission.asked_at + PERMISSION_RENEWAL_S:
                permission.asked_at = now
                self._permit(host, now)

    def _permit(self, host: str, now: float) -> None:
        self._ask(
            _Request(Method.CREATE_PERMISSION, {Attribute.PEER_ADDRESS: (host, 9)}, TIMEOUT_S, now), now
        )

    def _ask(self, request: _Request, now: float) -> None:
        self._requests[transaction := self._transaction()] = request
        request.is_signed = self._key is not None
        request.frame = self._encode(request.method, transaction, request.attributes)
        request.resend_at = None if self._reliable else now + RESEND_S
        self._frames.append(request.frame)

    def _encode(self, method: Method, transaction: bytes, attributes: stun.Attributes) -> bytes:
        return stun.encode(method, Kind.REQUEST, transaction, {**attributes, **self._challenge}, self._key)

    def _indicate(self, datagram: bytes, address: Address) -> bytes:
        self._indications += 1
        content: stun.Attributes = {Attribute.PEER_ADDRESS: address, Attribute.DATA: datagram}
        return stun.encode(Method.SEND, Kind.INDICATION, self._indications.to_bytes(12), content)

    def _transaction(self) -> bytes:
        return self._random.randbytes(stun.TRANSACTION_BYTES)
