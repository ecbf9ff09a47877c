"""One agent's access rules: the API that changes them, and the SQL that stores them.

`a2al.core.access.decide` applies them. On a private network `ANYONE` means its members, so that rule holds
only under the network key that it was made under.
"""

from collections.abc import Callable
from sqlite3 import Connection
from typing import final

import anyio.lowlevel
from attrs import evolve, frozen

from a2al._base import arguments
from a2al._base.forks import OwningProcess
from a2al._db.database import Store
from a2al._net.node_state_sql import PRESENT_KEY
from a2al._runtime.context import AgentContext
from a2al.core.access import ANYONE, Anyone, Policy, encode_token
from a2al.core.identity.aid import AID
from a2al.core.identity.hashes import sha256


@final
@frozen
class AccessRules:
    """Who may use an agent's service, as `Access.rules` reports it. The token itself cannot be read back.

    Attributes:
        anyone: Whether every peer that is not denied is let in.
        allowed: The peers that are let in.
        denied: The peers that are kept out.
        has_token: Whether a token lets callers in.
        enrol: Whether those who show the token join `allowed`.
    """

    anyone: bool
    allowed: list[AID]
    denied: list[AID]
    has_token: bool
    enrol: bool


class PolicyStore:
    """Keeps one agent's access policy in memory and on disk.

    `policy` is always what is on disk. Each of `on_change` is called as each change commits.
    """

    def __init__(self, agent_context: AgentContext, policy: Policy, store: Store) -> None:
        self.policy = policy
        self.on_change: list[Callable[[], None]] = []
        self._agent_context = agent_context
        self._store = store

    async def change(self, edit: Callable[[Policy], Policy]) -> None:
        """Replace the policy with what `edit` makes of it, in one commit."""
        self._agent_context.check_present()
        saved = self.policy

        def save(db: Connection) -> None:
            nonlocal saved
            old = load_policy(db, self._agent_context.aid)  # so that changes made at once all count
            saved = edit(old)
            save_policy(db, self._agent_context.aid, old, saved)

        def apply() -> None:
            self.policy = saved
            for listener in self.on_change:
                listener()

        await self._store.run(save, apply)

    async def enrol(self, peer: AID) -> None:
        """Add a peer that showed the token to the allow list, unless it has been denied meanwhile."""
        await self.change(
            lambda old: old if peer in old.denied else evolve(old, allowed=old.allowed | {peer})
        )


@final
class Access:
    """The rules on who may use an agent's service, at `agent.access`. Nobody may, until a rule says so.

    A denial beats everything; then come the allow list, the token, and `ANYONE`. Rules are stored, and
    a change also cuts the open streams that it no longer admits.
    """

    def __init__(self, policy_store: PolicyStore) -> None:
        self._policy_store = policy_store
        self._process = OwningProcess()

    async def allow(self, peer: AID | str | Anyone) -> None:
        """Let a peer in, lifting any denial.

        Args:
            peer: The peer, or `ANYONE` for every peer that is not denied.

        Raises:
            InvalidAID: The text is not an AID.
            NodeClosed: The node has closed, or the agent has been removed.
            StorageFailed: The rule could not be stored.
        """
        await self._set_rule(peer, allowed=True)

    async def deny(self, peer: AID | str | Anyone) -> None:
        """Keep a peer out, even if it has the token.

        Args:
            peer: The peer. `deny(ANYONE)` only undoes `allow(ANYONE)`.

        Raises:
            InvalidAID: The text is not an AID.
            NodeClosed: The node has closed, or the agent has been removed.
            StorageFailed: The rule could not be stored.
        """
        await self._set_rule(peer, denied=True)

    async def forget(self, peer: AID | str | Anyone) -> None:
        """Remove the rule for a peer, whether it allows or denies.

        Args:
            peer: The peer, or `ANYONE`.

        Raises:
            InvalidAID: The text is not an AID.
            NodeClosed: The node has closed, or the agent has been removed.
            StorageFailed: The rule could not be stored.
        """
        await self._set_rule(peer)

    async def set_token(self, token: str | None, *, enrol: bool = False) -> None:
        """Let in whoever shows this token. It replaces any earlier one.

        Args:
            token: The token, or None for no token. Only its hash is stored.
            enrol: Whether those who show it join the allow list, and so need it only once.

        Raises:
            ValueError: The token is empty.
            TooLarge: The token is more than 256 bytes in UTF-8.
            NodeClosed: The node has closed, or the agent has been removed.
            StorageFailed: The rule could not be stored.
        """
        arguments.flag(enrol, "enrol")
        token_hash = sha256(encode_token(token)) if token is not None else b""
        await self._policy_store.change(
            lambda old: evolve(old, token_hash=token_hash, enrol=enrol and bool(token))
        )

    async def rules(self) -> AccessRules:
        """Return the rules as they now stand."""
        self._process.check()
        await anyio.lowlevel.checkpoint()
        policy = self._policy_store.policy
        return AccessRules(
            anyone=policy.anyone,
            allowed=sorted(policy.allowed),
            denied=sorted(policy.denied),
            has_token=bool(policy.token_hash),
            enrol=policy.enrol,
        )

    async def _set_rule(
        self, peer: AID | str | Anyone, *, allowed: bool = False, denied: bool = False
    ) -> None:
        if peer is ANYONE:
            await self._policy_store.change(lambda old: evolve(old, anyone=allowed))
            return
        one = {AID(peer)}
        await self._policy_store.change(
            lambda old: evolve(
                old,
                allowed=old.allowed | one if allowed else old.allowed - one,
                denied=old.denied | one if denied else old.denied - one,
            )
        )


def load_policy(db: Connection, agent: AID) -> Policy:
    row = db.execute(
        f"SELECT anyone AND key_id IN (x'', {PRESENT_KEY}), token_hash, enrol FROM checked_access "
        "WHERE agent = ?",
        [bytes(agent)],
    ).fetchone()
    anyone, token_hash, enrol = row or (False, b"", False)
    peers = db.execute(
        "SELECT peer, allowed FROM checked_access_peers WHERE agent = ?", [bytes(agent)]
    ).fetchall()
    allowed = frozenset(AID(peer) for peer, is_allowed in peers if is_allowed)
    denied = frozenset(AID(peer) for peer, is_allowed in peers if not is_allowed)
    return Policy(bool(anyone), allowed, denied, token_hash, bool(enrol))


def save_policy(db: Connection, agent: AID, old: Policy, new: Policy) -> None:
    """Write what differs between the stored policy, `old`, and the new one."""
    aid = bytes(agent)
    db.execute("INSERT OR IGNORE INTO access VALUES (?, 0, x'', 0, x'')", [aid])
    db.execute(
        "UPDATE access SET token_hash = ?, enrol = ? WHERE agent = ?", [new.token_hash, new.enrol, aid]
    )
    if new.anyone != old.anyone:
        db.execute(f"UPDATE access SET anyone = ?, key_id = {PRESENT_KEY} WHERE agent = ?", [new.anyone, aid])
    for peer in (old.allowed ^ new.allowed) | (old.denied ^ new.denied):
        db.execute("DELETE FROM access_peers WHERE agent = ? AND peer = ?", [aid, bytes(peer)])
        if peer in new.allowed or peer in new.denied:
            db.execute("INSERT INTO access_peers VALUES (?, ?, ?)", [aid, bytes(peer), peer in new.allowed])
