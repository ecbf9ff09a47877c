"""Signing an agent's own entries into its replica."""

from collections.abc import Callable, Sequence

from attrs import evolve

from a2al._base.errors import NotAMember
from a2al._db.database import Job
from a2al._runtime.agent_store import Transaction
from a2al._runtime.rooms.replica import Replica
from a2al.core.errors import TooLarge
from a2al.core.identity.keys import Signer
from a2al.core.rooms.authors import AuthorKey, write_pairs
from a2al.core.rooms.entries import BODY_BYTES_MAX, KEYS, REVOKE, Content, SignedEntry
from a2al.core.rooms.membership import WRITERS, Role

_WHY_NOT = {
    Role.NONE: "no verified invitation for it is in the room. See `status` for entries that are hidden",
    Role.REVOKED: "it has been removed. An admin must invite it again",
    Role.PENDING: "it has only been proposed, and may read. An admin must invite it",
}


def own_key(signer: Signer) -> AuthorKey:
    return AuthorKey(bytes(signer.aid), signer.key.public, signer.proof)


def check_member(replica: Replica) -> None:
    if replica.role not in WRITERS:
        aid = replica.agent_store.agent_context.aid
        raise NotAMember(f"{aid} is not a member of {replica.link}: {_WHY_NOT[replica.role]}.")


def write(
    replica: Replica, draft: Content, also: Callable[[Transaction], object] = lambda change: None
) -> tuple[SignedEntry, Job[int]]:
    """The draft's author, parents and time are filled in. The job gives the entry's `seq`."""
    check_member(replica)
    replica.agent_store.agent_context.check_can_queue()
    if (key := own_key(replica.agent_store.agent_context.signer)) not in replica.authors.logged:
        try:
            log_keys(replica, [key])
        except TooLarge:
            if draft.kind != REVOKE:  # which a full room takes
                raise
    return _sign(replica, draft, also)


def log_keys(replica: Replica, keys: Sequence[AuthorKey]) -> None:
    """Put the first keys, as many as fit, in an entry. Frames do not cross an a2ald, and entries do."""
    count = max(n for n in range(1, len(keys[:16]) + 1) if len(write_pairs(keys[:n])) <= BODY_BYTES_MAX)
    _sign(replica, Content(b"", None, 0, KEYS, body=write_pairs(keys[:count])), lambda change: None)


def _sign(
    replica: Replica, draft: Content, also: Callable[[Transaction], object]
) -> tuple[SignedEntry, Job[int]]:
    agent_store, parents = (
        replica.agent_store,
        replica.history.parents_for(replica.me, draft.kind, draft.reply_to),
    )
    if draft.kind == REVOKE and replica.is_half_full:  # so another replica may be full
        parents = replica.history.anchored(parents)
    content = evolve(draft, author=replica.me, parents=parents, ts=int(agent_store.environment.wall() * 1000))
    entry = content.sign((signer := agent_store.agent_context.signer).key)
    return entry, replica.add_own(entry, own_key(signer), also)
