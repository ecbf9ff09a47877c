"""Taking a seat or taking it up again, and putting a member's parts together."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from sqlite3 import Connection

import anyio
from attrs import evolve, frozen

from a2al import AID, A2ALError, Agent, InvalidAID, NodeClosed
from a2al._app_support.http_service import Remote
from a2al._base import arguments
from a2al._base.concurrency import open_tasks
from a2al._base.environment import current_environment
from a2al._db import database
from a2al._db.database import Store
from a2al.coalition import _asking as asking
from a2al.coalition import _checks as checks
from a2al.coalition import _storage as storage
from a2al.coalition._auditor import Auditor
from a2al.coalition._door import as_code
from a2al.coalition._errors import InvalidArgument, NotApproved, Refused
from a2al.coalition._hearsay import Hearsay
from a2al.coalition._line import Line, Welcome, knock
from a2al.coalition._member import Member
from a2al.coalition._owner import Owner, Question
from a2al.coalition._replica import Replica
from a2al.coalition._rules import cards, shapes
from a2al.coalition._rules.messages import Voice
from a2al.coalition._rules.signing import Json, Key
from a2al.coalition._seats import LABEL_CHARACTERS_MAX, fingerprint
from a2al.coalition._source import Source, read_receipt
from a2al.coalition._speaker import Speaker
from a2al.core.arguments import path as check_path

CATCHING_UP_S = 5
PARTING_S = 2


@asynccontextmanager
async def join(
    agent: Agent,
    host: AID | str,
    code: str,
    data_dir: str | os.PathLike[str] | None,
    *,
    owner: Owner,
    name: str | None = None,
    role: str | None = None,
    trust_feed: bool = False,
) -> AsyncIterator[Member]:
    """Join the coalition at a host's AID or URL, with a code or an invitation, if the owner approves.

    `owner(question)` returns a `Consent` from the owner's key, or None. If `data_dir` has the seat already,
    it is taken up again, with or without the host. With None, the seat is lost when the block ends.
    Leaving the block does not leave the coalition. `trust_feed` is for hosts that show no signed log.
    """
    arguments.instance(agent, "agent", Agent)
    arguments.instance(host, "host", AID, str, bytes)
    arguments.function(owner, "owner", "question")
    arguments.flag(trust_feed, "trust_feed")
    if data_dir is not None:
        check_path(data_dir, "data_dir")
    if name is not None and not checks.sized(name, "name", 0, LABEL_CHARACTERS_MAX).isprintable():
        raise InvalidArgument("`name` has only printable characters.")
    if role is not None:
        checks.sized(role, "role", 0, checks.ID_CHARACTERS_MAX)
    try:
        remote, (path, entry) = Remote(agent, host), _entry(code)
    except InvalidAID as error:
        raise InvalidAID(
            f"{error} `host` may also be a URL, which begins with http:// or https://."
        ) from None
    folder, agent_context = database.folder_of(data_dir), agent._services.agent_context
    environment = evolve(current_environment.get(), wall=agent_context.environment.wall)
    async with database.open_store(folder, environment, storage.MEMBER) as store:
        facts, mark = await store.run(storage.facts), fingerprint(f"{agent.aid} {entry}").hex()
        if facts.get("is_refused") and facts["mark"] != mark:
            facts = {}
        if facts.get("mark", mark) != mark:
            raise ValueError(
                f"{folder} has a seat of another agent's, or from another code. Use a folder for each."
            )
        key = Key.from_seed(
            "agent", seed := bytes.fromhex(facts.get("seed") or environment.random.randbytes(32).hex())
        )
        request = {**entry, **_introduction(agent, key, name), **({"role": role} if role else {})}
        applicant = _Applicant(remote, store, key, owner, path, request, {"mark": mark, "seed": seed.hex()})
        line, voice = await applicant.enter(facts)
        source = Hearsay(line, store) if trust_feed else Replica(line, store, agent_context.clock, key.public)
        await store.run(partial(source.load, folder))
        auditor = Auditor(agent, source, voice.participant)
        try:
            async with open_tasks() as tasks:
                tasks.start(source.keep_reading)
                tasks.start(auditor.keep_copy)
                await _catch_up(source)
                yield Member(
                    Speaker(voice, line, source, environment, agent_context.clock), source, owner, auditor
                )
                await auditor.catch_up(PARTING_S)
        finally:
            source.fail(NodeClosed("The member has closed. Use it inside its `async with` block."))


@frozen
class _Applicant:
    """The `join` is saved before it is sent, so that after a crash the same one is sent again."""

    remote: Remote
    store: Store
    key: Key
    owner: Owner
    path: str
    request: Json
    identity: Json

    async def enter(self, facts: Json) -> tuple[Line, Voice]:
        if "welcome" in facts:
            line = Line(self.remote, Welcome.model_validate(facts["welcome"]))
            try:
                if facts["join"]:
                    await self._send(line, facts["join"])
                return line, self._voice(line.welcome)
            except Refused:  # so it was never logged, and the seat has probably lapsed
                pass
        line = Line(self.remote, await knock(self.remote, self.path, self.request))
        try:
            _check_role(self.request.get("role"), line.welcome)
            envelope = await self._ask_owner(line.welcome)
        except Exception:
            await self._give_back(line)
            raise
        await self.store.run(
            partial(
                storage.save,
                **self.identity,
                welcome=line.welcome.model_dump(),
                join=envelope,
                is_refused=False,
            )
        )
        await self._send(line, envelope)
        return line, self._voice(line.welcome)

    async def _give_back(self, line: Line) -> None:
        """Every host refuses a `leave` before the `join`. Ours also frees the seat."""
        with anyio.move_on_after(PARTING_S), suppress(A2ALError):
            await line.send(self._write(line.welcome, "leave", {}))

    def _write(self, welcome: Welcome, type: str, payload: Json) -> Json:
        environment = current_environment.get()
        return self._voice(welcome).write(
            type, payload, shapes.ulid(environment.wall(), environment.random.randbytes(10))
        )

    def _voice(self, welcome: Welcome) -> Voice:
        return Voice(self.key, welcome.coalition_id, self.request["card_url"], welcome.participant)

    async def _ask_owner(self, welcome: Welcome) -> Json:
        url, id = self.request["card_url"], welcome.coalition_id
        content = {"host": self.remote.url, "role": welcome.role, "goal": welcome.goal}
        summary = f"Join {welcome.goal or id!r} at {self.remote.url}, as {welcome.role!r}"
        consent = await asking.ask(
            self.owner, Question("join", summary, content, id, 1, id, welcome.participant, url)
        )
        if not consent or not consent.approved:
            raise NotApproved("The owner has not approved joining.")
        payload = {"card_url": url, "roles_requested": [welcome.role], "surfaces": [], "vault": "local"}
        return self._write(welcome, "join", payload | consent.signed)

    async def _send(self, line: Line, envelope: Json) -> None:
        def keep(db: Connection) -> None:
            storage.save(db, join=None, is_refused=False)
            storage.add_receipt(db, read_receipt(receipt), receipt)

        try:
            receipt = await line.send(envelope)
        except Refused:  # so the folder has no seat, and is free for another code
            await self.store.run(partial(storage.save, is_refused=True))
            raise
        await self.store.run(keep)


def _check_role(role: str | None, welcome: Welcome) -> None:
    """The draft's door gives the first free role for a mistyped one."""
    if role and isinstance(roles := welcome.roles, list) and role not in (welcome.role, *roles):
        raise ValueError(f"The `role` {role!r:.60} is not one of the roles, which are {roles!r:.500}.")


def _entry(pasted: str) -> tuple[str, Json]:
    if code := as_code(arguments.text(pasted, "code")):
        return "/v1/door/join", {"code": code}
    if found := re.fullmatch(r"\W*([\w-]{16,200})[^\w-]*", "".join(pasted.split()), re.ASCII):
        return "/invitations/redeem", {"invitation": found[1]}
    raise ValueError(
        f"`code` is {arguments.quoted(pasted)}, which is not a code, "
        "such as ABC-DEFG with no I, L, O, 0 or 1, or an invitation."
    )


def _introduction(agent: Agent, key: Key, name: str | None) -> Json:
    """The agent's own name is private, so it is not the default."""
    url = cards.url_of(agent.aid)
    tie = agent._services.agent_context.sign(cards.tied_content(url, key.public), cards.TIE)
    card = cards.write(name or "Coalition member", "member", key, f"a2al://{agent.aid}", tie)
    return {"card_url": url, "card": card, **({"display_name": name} if name else {})}


async def _catch_up(source: Source) -> None:
    """With the host away, a member that has a log of its own goes on from that."""
    with anyio.move_on_after(CATCHING_UP_S):
        while not source.is_current and not source.fault:
            await source.changed.wait()
    while not source.is_ready:
        source.check()
        await source.changed.wait()
