"""The client's side of an allocation on a TURN server (RFC 8656), which relays our datagrams.

Datagrams travel in Send and Data indications. Channels would save 32 bytes of each, at the price of another
table of leases.
"""

import hashlib
from contextlib import suppress
from random import Random

from attrs import Factory, define

from a2al.core.addresses import Address, Scope, may_follow
from a2al.core.errors import Malformed
from a2al.core.machine import Instant, Machine, earliest
from a2al.core.nat import stun
from a2al.core.nat.stun import Attribute, StunKind, StunMessage, StunMethod

LIFETIME_S = 600
REFRESH_S = 20.0  # far sooner than the allocation needs, to hold a NAT open and to notice a dead link
TIMEOUT_S = 8.0
RESEND_S = 0.2
PERMISSION_RENEWAL_S = 200.0  # each lasts 300 s
PERMISSIONS_MAX = 1024
WAITING_MAX = 8  # datagrams for one host, until it is permitted
CHALLENGES_MAX = 3
_CHALLENGE_BYTES_MAX = 763  # the RFC's limit on a realm or a nonce
_ANY_PORT = 9  # a permission is for a whole host, so the server ignores the port
_UDP = b"\x11\0\0\0"
_UNAUTHORIZED = 401
_STALE_NONCE = 438


@define
class _Request:
    """A request that the server has not answered. `challenges` counts those that led to this one."""

    method: StunMethod
    attributes: stun.Attributes
    frame: bytes
    is_signed: bool
    challenges: int
    sent_at: float
    timeout_s: float
    resend_at: float | None


@define
class _Permission:
    """A permission to exchange datagrams with one host, and the frames that wait for it."""

    asked_at: float
    used_at: float
    granted: bool = False
    waiting: list[bytes] = Factory(list)


class Allocation(Machine[bytes]):
    """One relayed address on a TURN server, from asking for it until it is lost.

    Its outputs are frames to send to the server. It has an `address` once the server has given one, and is
    over once it has a `failure`. The server's first answer must come within `first_timeout_s`. Over a
    `reliable` link nothing is sent twice.
    """

    def __init__(
        self,
        username: str,
        password: str,
        random: Random,
        now: Instant,
        *,
        reliable: bool,
        first_timeout_s: float,
    ) -> None:
        self.address: Address | None = None
        self.failure: str | None = None
        self._username = username.encode()
        self._password = password.encode()
        self._random = random
        self._reliable = reliable
        self._authentication: dict[int, bytes] = {}  # attributes for every request, after a challenge
        self._key: bytes | None = None
        self._requests: dict[bytes, _Request] = {}
        self._permissions: dict[str, _Permission] = {}
        self._frames: list[bytes] = []
        self._heard_at = now.mono
        self._refresh_at: float | None = None
        # Nothing answers an indication, so a counter will do for its transaction id.
        self._indication_id = random.getrandbits(64)
        attributes: stun.Attributes = {
            Attribute.REQUESTED_TRANSPORT: _UDP,
            Attribute.LIFETIME: LIFETIME_S.to_bytes(4),
        }
        self._send_request(StunMethod.ALLOCATE, attributes, now.mono, timeout_s=first_timeout_s)

    @property
    def deadline(self) -> float | None:
        deadline = self._refresh_at
        for request in self._requests.values():
            deadline = earliest(deadline, request.resend_at, request.sent_at + request.timeout_s)
        return deadline

    def wrap(self, datagrams: list[bytes], address: Address, now: Instant) -> list[bytes]:
        """Return the frames that carry these datagrams to a peer.

        They are returned, and not left for `drain`, because this is the path of every relayed datagram. For a
        host that is not yet permitted there are none: the last few wait, and come out of `drain` later.
        """
        frames = [self._encode_indication(datagram, address) for datagram in datagrams]
        permission = self._permissions.get(address[0])
        if permission is None:
            permission = self._add_permission(address[0], now.mono)
        permission.used_at = now.mono
        if permission.granted:
            return frames
        permission.waiting = [*permission.waiting, *frames][-WAITING_MAX:]
        return []

    def refresh(self, now: Instant, timeout_s: float = TIMEOUT_S) -> None:
        """Renew the allocation now, and fail if the server stays silent for `timeout_s`."""
        if self.address:
            lifetime: stun.Attributes = {Attribute.LIFETIME: LIFETIME_S.to_bytes(4)}
            self._send_request(StunMethod.REFRESH, lifetime, now.mono, timeout_s=timeout_s)

    def release(self) -> bytes:
        """Return the frame that frees the allocation. No answer is waited for."""
        return self._encode(StunMethod.REFRESH, self._new_transaction(), {Attribute.LIFETIME: bytes(4)})

    def handle_frame(self, frame: bytes, now: Instant) -> tuple[bytes, Address] | None:
        """Take a frame from the server. If it carries a peer's datagram, return that and its source."""
        with suppress(Malformed):
            message = stun.decode(frame)
            self._heard_at = now.mono
            if message.method == StunMethod.DATA and message.kind == StunKind.INDICATION:
                return message.attributes.get(Attribute.DATA, b""), message.address(Attribute.PEER_ADDRESS)
            if request := self._requests.get(message.transaction):
                self._take_response(request, message, now.mono)
        return None

    def handle_link_lost(self, reason: str) -> None:
        """The link to the server has ended, and the allocation with it."""
        self.failure = reason

    def drain(self, now: Instant) -> list[bytes]:
        for transaction, request in list(self._requests.items()):
            if now.mono >= request.sent_at + request.timeout_s:
                del self._requests[transaction]
                # If anything else has come meanwhile, the server is there and only this answer was lost.
                if request.method is StunMethod.ALLOCATE or self._heard_at <= request.sent_at:
                    self.failure = f"it did not answer in {request.timeout_s:g} s"
            elif request.resend_at is not None and now.mono >= request.resend_at:
                # Each wait is as long as all those before it.
                request.resend_at = now.mono + max(RESEND_S, now.mono - request.sent_at)
                self._frames.append(request.frame)
        if self._refresh_at is not None and now.mono >= self._refresh_at:
            self._refresh_at = now.mono + REFRESH_S
            self.refresh(now)
            self._renew_permissions(now.mono)
        frames, self._frames = self._frames, []
        return frames

    def _take_response(self, request: _Request, response: StunMessage, now: float) -> None:
        if response.kind == StunKind.SUCCESS:
            if request.is_signed and self._key and not response.is_signed_by(self._key):
                return
            self._take_success(request, response, now)
        elif response.error_code in (_UNAUTHORIZED, _STALE_NONCE):
            refused = request.is_signed and response.error_code == _UNAUTHORIZED
            if refused or request.challenges >= CHALLENGES_MAX:
                self.failure = "it refused the credentials"
            else:
                self._take_challenge(response)
                self._send_request(request.method, request.attributes, now, challenges=request.challenges + 1)
        elif request.method is not StunMethod.CREATE_PERMISSION:  # a forbidden host costs only that host
            self.failure = f"it answered with error {response.error_code}"
        del self._requests[response.transaction]

    def _take_success(self, request: _Request, response: StunMessage, now: float) -> None:
        if request.method is StunMethod.ALLOCATE:
            address = response.address(Attribute.RELAYED_ADDRESS)
            if not may_follow(address, Scope.MACHINE):
                raise Malformed("nothing can be sent to the relay's address")
            self.address = address
            self._refresh_at = now + REFRESH_S
        peer = request.attributes.get(Attribute.PEER_ADDRESS)
        if isinstance(peer, tuple) and peer[0] in self._permissions:
            permission = self._permissions[peer[0]]
            permission.granted = True
            self._frames += permission.waiting
            permission.waiting = []

    def _take_challenge(self, response: StunMessage) -> None:
        """Keep the server's realm and nonce, and derive the key that signs requests from now on."""
        for attribute in (Attribute.REALM, Attribute.NONCE):
            earlier = self._authentication.get(attribute, b"")
            self._authentication[attribute] = response.attributes.get(attribute, earlier)[
                :_CHALLENGE_BYTES_MAX
            ]
        self._authentication[Attribute.USERNAME] = self._username
        secret = b":".join([self._username, self._authentication[Attribute.REALM], self._password])
        self._key = hashlib.md5(secret, usedforsecurity=False).digest()

    def _add_permission(self, host: str, now: float) -> _Permission:
        if len(self._permissions) >= PERMISSIONS_MAX:
            least_recent = min(self._permissions, key=lambda other: self._permissions[other].used_at)
            del self._permissions[least_recent]
        self._permissions[host] = _Permission(asked_at=now, used_at=now)
        self._request_permission(host, now)
        return self._permissions[host]

    def _renew_permissions(self, now: float) -> None:
        """Renew those in use. Forget those that are idle or were never granted, so that `wrap` asks anew."""
        for host, permission in list(self._permissions.items()):
            if not permission.granted:
                if now >= permission.asked_at + TIMEOUT_S:
                    del self._permissions[host]
            elif now >= permission.used_at + PERMISSION_RENEWAL_S:
                del self._permissions[host]
            elif now >= permission.asked_at + PERMISSION_RENEWAL_S:
                permission.asked_at = now
                self._request_permission(host, now)

    def _request_permission(self, host: str, now: float) -> None:
        self._send_request(StunMethod.CREATE_PERMISSION, {Attribute.PEER_ADDRESS: (host, _ANY_PORT)}, now)

    def _send_request(
        self,
        method: StunMethod,
        attributes: stun.Attributes,
        now: float,
        *,
        timeout_s: float = TIMEOUT_S,
        challenges: int = 0,
    ) -> None:
        transaction = self._new_transaction()
        frame = self._encode(method, transaction, attributes)
        self._requests[transaction] = _Request(
            method,
            attributes,
            frame,
            is_signed=self._key is not None,
            challenges=challenges,
            sent_at=now,
            timeout_s=timeout_s,
            resend_at=None if self._reliable else now + RESEND_S,
        )
        self._frames.append(frame)

    def _encode(self, method: StunMethod, transaction: bytes, attributes: stun.Attributes) -> bytes:
        attributes = {**attributes, **self._authentication}
        return stun.encode(method, StunKind.REQUEST, transaction, attributes, self._key)

    def _encode_indication(self, datagram: bytes, address: Address) -> bytes:
        """Encode the Send indication that carries one datagram."""
        self._indication_id += 1
        transaction = self._indication_id.to_bytes(stun.TRANSACTION_BYTES)
        attributes: stun.Attributes = {Attribute.PEER_ADDRESS: address, Attribute.DATA: datagram}
        return stun.encode(StunMethod.SEND, StunKind.INDICATION, transaction, attributes)

    def _new_transaction(self) -> bytes:
        return self._random.randbytes(stun.TRANSACTION_BYTES)
