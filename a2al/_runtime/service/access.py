"""One agent's access rules: changing them, and keeping them on disk."""

from collections.abc import Callable
from sqlite3 import Connection
from typing import final

import anyio.lowlevel
from attrs import evolve, frozen

from a2al._base import arguments
from a2al._base.forks import Origin
from a2al._db.database import Store
from a2al._runtime.context import AgentContext
from a2al._runtime.service import access_sql
from a2al.core.access import ANYONE, Anyone, Policy, encode_token
from a2al.core.identity.aid import AID
from a2al.core.identity.hashes import sha256


@final
@frozen
class AccessRules:
    """Who may use an agent's service. The token itself cannot be read back."""

    anyone: bool
    allowed: list[AID]
    denied: list[AID]
    has_token: bool
    enrol: bool


class PolicyStore:
    """`policy` is always what is on disk. `on_change` is called as each change commits."""

    def __init__(self, agent_context: AgentContext, policy: Policy, store: Store) -> None:
        self.policy = policy
        self.on_change: Callable[[], None] = lambda: None
        self._agent_context = agent_context
        self._store = store

    async def change(self, edit: Callable[[Policy], Policy]) -> None:
        self._agent_context.check_present()
        saved = self.policy

        def save(db: Connection) -> None:
            nonlocal saved
            old = access_sql.load(db, self._agent_context.aid)  # so that changes made at once all count
            access_sql.save(db, self._agent_context.aid, old, saved := edit(old))

        def apply() -> None:
            self.policy = saved
            self.on_change()

        await self._store.run(save, apply)

    async def enrol(self, peer: AID) -> None:
        await self.change(
            lambda old: old if peer in old.denied else evolve(old, allowed=old.allowed | {peer})
        )


@final
class Access:
    """`agent.access`: who may use the agent's service. Nobody may, until a rule says so.

    A denial beats everything; then come the allow list, the token, and `ANYONE`. Rules are stored, and
    a change also cuts the open streams that it no longer admits.
    """

    def __init__(self, policy_store: PolicyStore) -> None:
        self._policy_store = policy_store
        self._origin = Origin()

    async def allow(self, peer: AID | str | Anyone) -> None:
        """Let a peer in, lifting any denial; or, with `ANYONE`, every peer that is not denied."""
        await self._list(peer, allowed=True)

    async def deny(self, peer: AID | str | Anyone) -> None:
        """Keep a peer out, even with the token. `deny(ANYONE)` only undoes `allow(ANYONE)`."""
        await self._list(peer, denied=True)

    async def forget(self, peer: AID | str | Anyone) -> None:
        """Remove the rule for a peer, or for `ANYONE`."""
        await self._list(peer)

    async def set_token(self, token: str | None, *, enrol: bool = False) -> None:
        """Let in whoever shows this token; None removes it. With `enrol` they join the allow list."""
        arguments.flag(enrol, "enrol")
        token_hash = sha256(encode_token(token)) if token is not None else b""
        await self._policy_store.change(
            lambda old: evolve(old, token_hash=token_hash, enrol=enrol and bool(token))
        )

    async def rules(self) -> AccessRules:
        """The rules as they now stand."""
        self._origin.check()
        await anyio.lowlevel.checkpoint()
        policy = self._policy_store.policy
        allowed, denied = sorted(policy.allowed), sorted(policy.denied)
        return AccessRules(policy.anyone, allowed, denied, bool(policy.token_hash), policy.enrol)

    async def _list(self, peer: AID | str | Anyone, *, allowed: bool = False, denied: bool = False) -> None:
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
