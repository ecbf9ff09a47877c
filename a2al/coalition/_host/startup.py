"""Opening a host: founding a coalition or resuming it from its folder, and putting the parts together."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from sqlite3 import Connection

import anyio

from a2al import AID, A2ALError, Agent, NotAMember, Room
from a2al._app_support import canonical_json
from a2al._app_support.agent_internals import AgentInternals
from a2al._base import arguments
from a2al._base.concurrency import open_tasks
from a2al._base.extras import needing_extra
from a2al._db import database, opening
from a2al.coalition import _storage as storage
from a2al.coalition._host import planning
from a2al.coalition._host.admission import SeatAdmission
from a2al.coalition._host.host import Host
from a2al.coalition._host.planning import Charter, Planner, least_cost
from a2al.coalition._host.readers import LogReaders
from a2al.coalition._host.sequencer import Sequencer
from a2al.coalition._mirror import MirrorWriter
from a2al.coalition._rules import cards, values
from a2al.coalition._rules.chain import Chain
from a2al.coalition._rules.messages import HOST, EnvelopeSigner
from a2al.coalition._rules.values import Json, JwsKey
from a2al.coalition._wire import new_code
from a2al.core.arguments import path as check_path

NAME = "Coalition host"
CLOSING_TIMEOUT_S = 2  # for the mirror to catch up, as the host closes


@asynccontextmanager
async def open_host(
    agent: Agent,
    charter: Charter,
    data_dir: str | os.PathLike[str] | None,
    *,
    planner: Planner = least_cost,
    invitations_only: bool = False,
    url: str | None = None,
) -> AsyncIterator[Host]:
    """Host one coalition as this agent, and give the ASGI app to serve.

    If the folder has the coalition already, it goes on as it stood, with its own charter, code and seats.

    Args:
        agent: The agent that is the host.
        charter: What a new coalition's members are to agree to.
        data_dir: The folder of the host's database. With None, the coalition is lost when the block ends.
        planner: A function `planner(offers, held)`, plain or async, that returns a list of plans. Each maps a
            need's id to a participant.
        invitations_only: Whether to have no code, so that only invitations count.
        url: Where a proxy makes the app reachable.

    Yields:
        The host, which is an ASGI app.

    Raises:
        ValueError: The folder has another coalition, the charter's deadline has passed, or `url` is
            malformed.
        DataDirInUse: Another host has the database open.
        StorageFailed: The database cannot be read or written.
    """
    with needing_extra("coalition"):
        from a2al.coalition._host.routes import HostRoutes  # here, so that members never import Starlette

    arguments.instance(agent, "agent", Agent)
    arguments.instance(charter, "charter", Charter)
    arguments.function(planner, "planner", "offers", "held")
    arguments.flag(invitations_only, "invitations_only")
    if data_dir is not None:
        check_path(data_dir, "data_dir")
    if url is not None and not re.match(r"https?://[^/\s]+(/\S*)?\Z", arguments.text(url, "url")):
        raise ValueError(f"`url` is such as https://example.org, and {arguments.quoted(url)} is not.")
    folder = database.folder_of(data_dir)
    internals = AgentInternals(agent)
    environment = internals.environment
    async with database.open_store(folder, environment, storage.HOST) as store:
        if not await store.run(storage.facts):
            facts, first_record = _found(agent.aid, internals, charter, invitations_only)
            await store.run(partial(_save, facts, first_record))
        facts, chain, taken = await store.run(partial(_load, folder))
        _check_is_same_coalition(chain, agent.aid, charter, folder)
        room = await _open_mirror(agent, facts.get("mirror"), chain.log_state.charter.goal)
        await store.run(partial(storage.save, mirror=room.link))
        key = JwsKey.from_seed(HOST, bytes.fromhex(facts["seed"]))
        signer = EnvelopeSigner(key, chain.log_state.coalition_id, chain.host.url, HOST)
        sequencer = Sequencer(chain, signer, store, environment, internals.clock)
        storage.resume_seats(taken, internals.clock)
        admission = SeatAdmission(sequencer, store, taken, facts["code"], facts["sizes"])
        mirror_writer = MirrorWriter(room, chain, sequencer.changed)
        if invitations_only:
            await admission.set_code(None)
        card = partial(cards.write, NAME, "host", key, tie=facts["tie"])
        readers = LogReaders(chain, admission, store)
        app = HostRoutes(
            sequencer, admission, readers, card, room.link, url.rstrip("/") if url else None
        ).app()
        async with open_tasks() as tasks:
            tasks.start(sequencer.keep_deadline)
            tasks.start(mirror_writer.keep_copying)
            yield Host(sequencer, admission, readers, planner, room.link, app, invitations_only)
            await readers.wait_until_told()  # if the deadline has ended it
            with anyio.move_on_after(CLOSING_TIMEOUT_S), suppress(A2ALError):
                await mirror_writer.catch_up()


def _found(
    aid: AID, internals: AgentInternals, charter: Charter, invitations_only: bool
) -> tuple[Json, Json]:
    """Make a new coalition, and return the facts to store and its first record."""
    environment = internals.environment
    # If peers dispute the time, the coalition starts by the earlier one and ends by the later.
    now, latest = sorted([environment.wall(), internals.clock.best_guess()])
    ts = canonical_json.timestamp(now)
    seed = environment.random.randbytes(32)
    key = JwsKey.from_seed(HOST, seed)
    url = cards.url_of(aid)
    tie = internals.sign(cards.tied_content(url, key.public), cards.TIE)
    card = cards.write(NAME, "host", key, f"a2al://{aid}", tie)
    coalition_id = values.ulid(now, environment.random.randbytes(10))
    event_id = values.ulid(now, environment.random.randbytes(10))
    default_deadline = canonical_json.timestamp(latest + planning.DEFAULT_LIFETIME_S)
    payload = planning.charter_payload(charter, 1, ts, default_deadline, now)
    envelope = EnvelopeSigner(key, coalition_id, url, HOST).write("charter", payload, event_id)
    code = None if invitations_only else new_code(environment.random)
    facts = {"seed": seed.hex(), "tie": tie, "sizes": charter.roles, "code": code}
    return facts, Chain(card, envelope, now).check(envelope, ts, card).record


def _check_is_same_coalition(chain: Chain, aid: AID, charter: Charter, folder: Path | None) -> None:
    """Raise `ValueError` unless the stored coalition is this agent's, with this charter's goal.

    The goal of any revision will do, since a program may pass its first charter after it has revised it.
    """
    envelopes = [record["envelope"] for record in chain.records]
    goals = {one["payload"].get("goal") for one in envelopes if one["on_behalf_of"] == HOST}
    if chain.host.aid != aid or charter.goal not in goals:
        found = f"{chain.host.aid}'s coalition for {chain.log_state.charter.goal!r:.80}"
        raise ValueError(f"{folder} has {found}. Use a folder for each, and `revise` to change a charter.")


def _save(facts: Json, record: Json, db: Connection) -> None:
    storage.save(db, **facts)
    storage.add_records(db, [record])


def _load(folder: Path | None, db: Connection) -> tuple[Json, Chain, list[storage.AssignedSeat]]:
    with opening.decoding(folder, storage.HOST):
        return storage.facts(db), Chain.of(storage.records(db)), storage.load_seats(db)


async def _open_mirror(agent: Agent, link: str | None, goal: str) -> Room:
    """Open the mirror's room, or make one if there is none yet or the node has lost it."""
    if link:
        with suppress(NotAMember):
            return await agent.rooms.get(link)
    return await agent.rooms.create(goal.encode()[:200].decode(errors="ignore"))
