"""Opening a member: taking a seat or resuming it from its folder, and putting the parts together."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from sqlite3 import Connection

import anyio
from attrs import frozen

from a2al import AID, A2ALError, Agent, InvalidAID, NodeClosed
from a2al._app_support.agent_internals import AgentInternals
from a2al._app_support.http_service import HttpService
from a2al._base import arguments
from a2al._base.concurrency import open_tasks
from a2al._base.environment import current_environment
from a2al._db import database
from a2al._db.database import Store
from a2al.coalition import _arguments as checks
from a2al.coalition import _storage as storage
from a2al.coalition._errors import InvalidArgument, NotApproved, Refused
from a2al.coalition._member.client import HostClient, JoinAccepted, request_seat
from a2al.coalition._member.member import EnvelopeSender, Member
from a2al.coalition._member.owner import Owner, Question, ask_owner
from a2al.coalition._member.sources import (
    MirrorVerifier,
    StateSource,
    UnverifiedFeed,
    VerifiedLog,
    read_receipt,
)
from a2al.coalition._rules import cards, values
from a2al.coalition._rules.messages import EnvelopeSigner
from a2al.coalition._rules.values import Json, JwsKey
from a2al.coalition._wire import LABEL_CHARACTERS_MAX, as_code, fingerprint
from a2al.core.arguments import path as check_path

CATCH_UP_TIMEOUT_S = 5
CLOSING_TIMEOUT_S = 2  # for each last step: giving back a seat, or letting the mirror catch up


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
    """Join a coalition as this agent, if its owner approves.

    If the folder has the seat already, it is taken up again, with or without the host. Leaving the block does
    not leave the coalition.

    Args:
        agent: The agent that joins.
        host: The host's AID, or its http or https URL.
        code: The coalition's code, or an invitation.
        data_dir: The folder of the member's database. With None, the seat is lost when the block ends.
        owner: A function `owner(question)`, plain or async, that returns a `Consent` from the owner's key, or
            None to give no answer.
        name: What the other members see this one called, in up to 64 characters.
        role: The role to ask for. If it is full, the first free one is given.
        trust_feed: Whether to believe the host's unsigned feed, for a host that shows no signed log.

    Yields:
        The member.

    Raises:
        Refused: The host gives no seat, as for a wrong code or a full coalition.
        NotApproved: The owner did not approve joining.
        HostFaulty: The host's answer or its log breaks the rules.
        ServiceUnavailable: The host gives no usable answer. One at an AID may also raise as `Agent.fetch`
            does.
        InvalidAID: `host` is neither an AID nor a URL.
        ValueError: The folder has another seat, the charter has no such role, or `code` or `name` is
            malformed.
        DataDirInUse: Another member has the database open.
        StorageFailed: The database cannot be read or written.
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
        checks.sized(role, "role", 0, values.ID_CHARACTERS_MAX)
    try:
        http = HttpService(agent, host)
    except InvalidAID as error:
        raise InvalidAID(
            f"{error} `host` may also be a URL, which begins with http:// or https://."
        ) from None
    path, credential = _read_code(code)
    folder = database.folder_of(data_dir)
    internals = AgentInternals(agent)
    environment = internals.environment
    async with http.keep_alive(), database.open_store(folder, environment, storage.MEMBER) as store:
        facts = await store.run(storage.facts)
        # The mark says whose seat the folder has, and from which code.
        mark = fingerprint(f"{agent.aid} {credential}").hex()
        if facts.get("is_refused") and facts["mark"] != mark:
            facts = {}
        if facts.get("mark", mark) != mark:
            raise ValueError(
                f"{folder} has a seat of another agent's, or from another code. Use a folder for each."
            )
        seed = bytes.fromhex(facts["seed"]) if facts.get("seed") else environment.random.randbytes(32)
        key = JwsKey.from_seed("agent", seed)
        request = {**credential, **_introduction(agent, key, name)}
        if role:
            request["role"] = role
        applicant = _Applicant(http, store, key, owner, path, request, {"mark": mark, "seed": seed.hex()})
        client, signer = await applicant.enter(facts)
        source = (
            UnverifiedFeed(client, store)
            if trust_feed
            else VerifiedLog(client, store, internals.clock, key.public)
        )
        await store.run(partial(source.load, folder))
        mirror_verifier = MirrorVerifier(agent, source, signer.participant)
        try:
            async with open_tasks() as tasks:
                tasks.start(source.keep_reading)
                tasks.start(mirror_verifier.keep_copy)
                await _catch_up(source)
                sender = EnvelopeSender(signer, client, source, environment, internals.clock)
                yield Member(sender, source, owner, mirror_verifier)
                await mirror_verifier.catch_up(CLOSING_TIMEOUT_S)
        finally:
            source.fail(NodeClosed("The member has closed. Use it inside its `async with` block."))


@frozen
class _Applicant:
    """Gets a seat from a host, and has its `join` logged.

    The `join` is saved before it is sent, so that after a crash the same one is sent again. `identity` has
    the facts that are stored with it.
    """

    http: HttpService
    store: Store
    key: JwsKey
    owner: Owner
    path: str
    request: Json
    identity: Json

    async def enter(self, facts: Json) -> tuple[HostClient, EnvelopeSigner]:
        """Go on from the stored facts, or else ask for a new seat and have the owner approve it."""
        if "welcome" in facts:
            client = HostClient(self.http, JoinAccepted.model_validate(facts["welcome"]))
            try:
                if facts["join"]:
                    await self._send(client, facts["join"])
                return client, self._signer(client.welcome)
            except Refused:  # so it was never logged, and the seat has probably lapsed
                pass
        client = HostClient(self.http, await request_seat(self.http, self.path, self.request))
        try:
            _check_role(self.request.get("role"), client.welcome)
            envelope = await self._ask_owner(client.welcome)
        except Exception:
            await self._give_back(client)
            raise
        await self.store.run(
            partial(
                storage.save,
                **self.identity,
                welcome=client.welcome.model_dump(),
                join=envelope,
                is_refused=False,
            )
        )
        await self._send(client, envelope)
        return client, self._signer(client.welcome)

    async def _give_back(self, client: HostClient) -> None:
        """Give back a seat that will not be taken.

        Every host refuses a `leave` before the `join`. Ours also frees the seat.
        """
        with anyio.move_on_after(CLOSING_TIMEOUT_S), suppress(A2ALError):
            await client.send(self._write(client.welcome, "leave", {}))

    def _write(self, welcome: JoinAccepted, type: str, payload: Json) -> Json:
        environment = current_environment.get()
        return self._signer(welcome).write(
            type, payload, values.ulid(environment.wall(), environment.random.randbytes(10))
        )

    def _signer(self, welcome: JoinAccepted) -> EnvelopeSigner:
        return EnvelopeSigner(self.key, welcome.coalition_id, self.request["card_url"], welcome.participant)

    async def _ask_owner(self, welcome: JoinAccepted) -> Json:
        """Return the `join` with the owner's signature, or raise `NotApproved`."""
        url = self.request["card_url"]
        id = welcome.coalition_id
        content = {"host": self.http.url, "role": welcome.role, "goal": welcome.goal}
        summary = f"Join {welcome.goal or id!r} at {self.http.url}, as {welcome.role!r}"
        question = Question(
            kind="join",
            summary=summary,
            content=content,
            id=id,
            revision=1,
            coalition_id=id,
            participant=welcome.participant,
            card_url=url,
        )
        consent = await ask_owner(self.owner, question)
        if not consent or not consent.approved:
            raise NotApproved("The owner has not approved joining.")
        payload = {"card_url": url, "roles_requested": [welcome.role], "surfaces": [], "vault": "local"}
        return self._write(welcome, "join", payload | consent.signed)

    async def _send(self, client: HostClient, envelope: Json) -> None:
        def keep(db: Connection) -> None:
            storage.save(db, join=None, is_refused=False)
            storage.add_receipt(db, read_receipt(receipt), receipt)

        try:
            receipt = await client.send(envelope)
        except Refused:  # so the folder has no seat, and is free for another code
            await self.store.run(partial(storage.save, is_refused=True))
            raise
        await self.store.run(keep)


def _check_role(role: str | None, welcome: JoinAccepted) -> None:
    """Refuse a role that the host does not have. By the draft, it gives the first free one for a typo."""
    roles = welcome.roles
    if role and isinstance(roles, list) and role not in (welcome.role, *roles):
        raise ValueError(f"The `role` {role!r:.60} is not one of the roles, which are {roles!r:.500}.")


def _read_code(pasted: str) -> tuple[str, Json]:
    """Read a code or an invitation. Return the route that takes it, and its part of the request."""
    if code := as_code(arguments.text(pasted, "code")):
        return "/v1/door/join", {"code": code}
    if found := re.fullmatch(r"\W*([\w-]{16,200})[^\w-]*", "".join(pasted.split()), re.ASCII):
        return "/invitations/redeem", {"invitation": found[1]}
    raise ValueError(
        f"`code` is {arguments.quoted(pasted)}, which is not a code, "
        "such as ABC-DEFG with no I, L, O, 0 or 1, or an invitation."
    )


def _introduction(agent: Agent, key: JwsKey, name: str | None) -> Json:
    """Make this member's card, and the part of a request for a seat that presents it.

    The agent's own name is private, so it is not the default for `name`.
    """
    url = cards.url_of(agent.aid)
    tie = AgentInternals(agent).sign(cards.tied_content(url, key.public), cards.TIE)
    card = cards.write(name or "Coalition member", "member", key, f"a2al://{agent.aid}", tie)
    introduction = {"card_url": url, "card": card}
    if name:
        introduction["display_name"] = name
    return introduction


async def _catch_up(source: StateSource) -> None:
    """Wait until the member has a state to show.

    With the host away, a member that has a log of its own goes on from that.
    """
    with anyio.move_on_after(CATCH_UP_TIMEOUT_S):
        while not source.is_current and not source.fault:
            await source.changed.wait()
    while not source.is_ready:
        source.check()
        await source.changed.wait()
