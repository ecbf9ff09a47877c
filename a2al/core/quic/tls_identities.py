"""Who is at each end of a connection: the certificate that we present, and the one that we accept."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from a2al.core.errors import InvalidAID, InvalidIdentity
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import Delegation
from a2al.core.identity.keys import Signer
from a2al.core.identity.verifier import DelegationVerifier
from a2al.core.machine import Instant
from a2al.core.quic.certificates import make_certificate, read_certificate
from a2al.core.quic.engine.handshake import Credentials, Trust

MayCheck = Callable[[AID, bytes, float], bool]
"""Whether there is time to check this proof now."""


class LocalIdentity:
    """An AID that answers here. Its certificate is made when first needed."""

    def __init__(self, signer: Signer) -> None:
        self.signer = signer

    @cached_property
    def credentials(self) -> Credentials:
        return Credentials.load(make_certificate(self.signer), self.signer.key)


class TlsIdentities:
    """A client names both ends. A server starts as the node, and the server name picks from `hosts`."""

    def __init__(
        self,
        authority: DelegationVerifier,
        host: LocalIdentity,
        hosts: dict[AID, LocalIdentity],
        target: AID | None,
        may_check: MayCheck | None,
    ) -> None:
        self.is_client = target is not None
        self.peer: Delegation | None = None
        self.now = Instant(0.0, 0.0)  # when the datagram in hand arrived
        self._authority = authority
        self._host = host
        self._hosts = hosts
        self._target = target
        self._may_check = may_check

    @property
    def local(self) -> AID:
        return self._host.signer.aid

    def trust(self) -> Trust:
        return Trust(self._present, self._verify)

    def _present(self, server_name: str | None) -> Credentials:
        if server_name:
            with suppress(InvalidAID):
                self._host = self._hosts.get(AID(server_name), self._host)
        return self._host.credentials

    def _verify(self, certificate: bytes) -> bytes:
        aid, key, proof = read_certificate(certificate)
        if self._target not in (None, aid):
            raise InvalidIdentity(f"{aid} answered in its place")
        if self._may_check and not self._may_check(aid, proof, self.now.mono):
            raise InvalidIdentity("the node is busy checking wallets' proofs; try again")
        grant = self._authority.verify(aid, key, proof, self.now.wall)
        self._authority.check_current(grant, self.now.wall)
        self.peer = grant
        return key
