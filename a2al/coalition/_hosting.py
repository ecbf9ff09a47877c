"""Founding a coalition or taking it up again, and putting a host's parts together."""

import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from sqlite3 import Connection

import anyio
from attrs import evolve

from a2al import A2ALError, Agent, NotAMember, Room
from a2al._app_support import canonical_json as documents
from a2al._base import arguments
from a2al._base.concurrency import open_tasks
from a2al._base.environment import Environment, current_environment
from a2al._base.extras import needing_extra
from a2al._db import database, opening
from a2al.coalition import _charter as charters
from a2al.coalition import _seats as seats
from a2al.coalition import _storage as storage
from a2al.coalition._charter import Charter
from a2al.coalition._clerk import Clerk
from a2al.coalition._door import Door, new_code
from a2al.coalition._host import Host
from a2al.coalition._mirror import Scribe
from a2al.coalition._planner import Planner, least_cost
from a2al.coalition._readers import Readers
from a2al.coalition._rules import cards, shapes
from a2al.coalition._rules.chain import Chain
from a2al.coalition._rules.messages import HOST, Voice
from a2al.coalition._rules.signing import Json, Key
from a2al.core.arguments import path as check_path

NAME = "Coalition host"
PARTING_S = 2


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

    If `data_dir` has the coalition already it goes on as it stood, with its own charter and door. With None
    it is lost when the block ends. `planner(offers, held)` returns plans, each from need to member. `url` is
    where a proxy makes the app reachable.
    """
    with needing_extra("coalition"):
        from a2al.coalition._routes import Routes

    arguments.instance(agent, "agent", Agent)
    arguments.instance(charter, "charter", Charter)
    arguments.function(planner, "planner", "offers", "held")
    arguments.flag(invitations_only, "invitations_only")
    if data_dir is not None:
        check_path(data_dir, "data_dir")
    if url is not None and not re.match(r"https?://[^/\s]+(/\S*)?\Z", arguments.text(url, "url")):
        raise ValueError(f"`url` is such as https://example.org, and {arguments.quoted(url)} is not.")
    folder, agent_context = database.folder_of(data_dir), agent._services.agent_context
    environment = evolve(current_environment.get(), wall=agent_context.environment.wall)
    async with database.open_store(folder, environment, storage.HOST) as store:
        if not await store.run(storage.facts):
            await store.run(partial(_save, *_found(agent, charter, environment, invitations_only)))
        facts, chain, taken = await store.run(partial(_load, folder))
        goals = {
            one["envelope"]["payload"].get("goal")
            for one in chain.records
            if one["envelope"]["on_behalf_of"] == HOST
        }
        if chain.host.aid != agent.aid or charter.goal not in goals:
            found = f"{chain.host.aid}'s coalition for {chain.board.charter.goal!r:.80}"
            raise ValueError(
                f"{folder} has {found}. Use a folder for each, and `revise` to change a charter."
            )
        room = await _open_mirror(agent, facts.get("mirror"), chain.board.charter.goal)
        await store.run(partial(storage.save, mirror=room.link))
        key = Key.from_seed(HOST, bytes.fromhex(facts["seed"]))
        voice = Voice(key, chain.board.coalition_id, chain.host.url, HOST)
        clerk = Clerk(chain, voice, store, environment, agent_context.clock)
        seats.resume(taken, agent_context.clock)
        door, scribe = (
            Door(clerk, store, taken, facts["code"], facts["sizes"]),
            Scribe(room, chain, clerk.changed),
        )
        if invitations_only:
            await door.set_code(None)
        card = partial(cards.write, NAME, "host", key, tie=facts["tie"])
        readers = Readers(chain, door, store)
        app = Routes(clerk, door, readers, card, room.link, url and url.rstrip("/")).app()
        async with open_tasks() as tasks:
            tasks.start(clerk.keep_deadline)
            tasks.start(scribe.keep_copying)
            yield Host(clerk, door, readers, planner, room.link, app, invitations_only)
            await readers.wait_until_told()  # if the deadline has ended it
            with anyio.move_on_after(PARTING_S), suppress(A2ALError):
                await scribe.catch_up()


def _found(
    agent: Agent, charter: Charter, environment: Environment, invitations_only: bool
) -> tuple[Json, Json]:
    """The facts to keep, and the first record. If peers dispute the time, it starts early and ends late."""
    agent_context = agent._services.agent_context
    now, latest = sorted([environment.wall(), agent_context.clock.best_guess()])
    seed, url = environment.random.randbytes(32), cards.url_of(agent.aid)
    key, ts = Key.from_seed(HOST, seed), documents.timestamp(now)
    tie = agent_context.sign(cards.tied_content(url, key.public), cards.TIE)
    card = cards.write(NAME, "host", key, f"a2al://{agent.aid}", tie)
    coalition_id, event_id = (shapes.ulid(now, environment.random.randbytes(10)) for _ in range(2))
    payload = charters.payload(charter, 1, ts, documents.timestamp(latest + charters.LASTS_S), now)
    envelope = Voice(key, coalition_id, url, HOST).write("charter", payload, event_id)
    facts: Json = {"seed": seed.hex(), "tie": tie, "sizes": charter.roles}
    facts["code"] = None if invitations_only else new_code(environment.random)
    return facts, Chain(card, envelope, now).check(envelope, ts, card).record


def _save(facts: Json, record: Json, db: Connection) -> None:
    storage.save(db, **facts)
    storage.add_records(db, [record])


def _load(folder: Path | None, db: Connection) -> tuple[Json, Chain, list[seats.Seat]]:
    with opening.decoding(folder, storage.HOST):
        return storage.facts(db), Chain.of(storage.records(db)), seats.load(db)


async def _open_mirror(agent: Agent, link: str | None, goal: str) -> Room:
    """A node that has lost the room makes another."""
    if link:
        with suppress(NotAMember):
            return await agent.rooms.get(link)
    return await agent.rooms.create(goal.encode()[:200].decode(errors="ignore"))
