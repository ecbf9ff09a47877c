"""Flipping single bits in a data folder that uses every feature, and seeing what comes of each."""

import json
import logging
import shutil
from collections import Counter
from contextlib import closing, contextmanager
from logging.handlers import BufferingHandler
from random import Random

import anyio

import a2al
import a2al.testing
from a2al._db import opening
from a2al._runtime import schema
from a2al.coalition._storage import HOST, MEMBER
from a2al.tasks import Buyer, Ticket
from a2al.tasks._db.schema import LAYOUT as BOOKS
from tests.support import coalition_fixtures, write_node_fixture, write_seller_fixture
from tests.support.tasks_fixtures import stall, trading

LAYOUTS = {layout.file_name: layout for layout in (schema.NODE, BOOKS, HOST, MEMBER)}
SHARES = {"node.db": 10, "tasks.db": 3, "coalition-*.db": 3, "objects/*/*": 2, "master-keys/*": 2}


def write(home):
    """Return a folder with a node, a seller, and a coalition's host and member."""
    a2al.testing.run(lambda network: write_node_fixture.write(network, home))
    a2al.testing.run(lambda network: write_seller_fixture.write(network, home / "books"), seed=1)
    a2al.testing.run(lambda network: coalition_fixtures.keep(network, home / "circle"), seed=1)
    for path in [*home.glob("books/*.db"), *home.glob("circle/*.db")]:
        shutil.move(path, home / "ada")
    return home / "ada"


async def look_at_node(network, folder):
    await anyio.sleep(write_node_fixture.WRITING_S)
    async with network.node(folder) as node:
        facts = await write_node_fixture.describe(node)
        await (ada := await node.agent("ada")).rotate()  # which reads the master key
        return facts, ada.identity.aid


async def look_at_books(network, folder):
    kept = folder.parent / "books"
    facts = json.loads((kept / "facts.json").read_text())
    async with network.node() as node:
        bob = await node.agent("bob", identity=a2al.Identity.load(kept / "identity.json"))
        async with trading(stall(sandbox=True), bob, bob, folder) as m:
            before = await m.shop.stats(), [line async for line in m.shop.ledger()]
            await m.shop.resume()
            done = [await m.buyer.collect(Ticket(**ticket)) for ticket in facts["tickets"]]
            done.append(
                await Buyer(bob.aid, agent=bob, api_key=facts["key"]).buy("text.shout", {"text": "a"})
            )
            return before, [one.output for one in done]


async def look_at_coalition(network, folder):
    kept = folder.parent / "circle"
    code = json.loads((kept / "facts.json").read_text())["code"]
    await anyio.sleep(100)
    async with network.node() as node:
        other = await node.agent("host", identity=a2al.Identity.load(kept / "host.json"))
        me = await node.agent("member", identity=a2al.Identity.load(kept / "member.json"))
        async with (
            coalition_fixtures.hosting(other, folder) as host,
            coalition_fixtures.seated(me, other.aid, code, folder) as member,
        ):
            return host.code, host.log, member.log, member.receipts, member.state.model_dump()


def read_rows(folder, layout):
    """Every row that the store would give, whether or not the public API shows it."""
    with closing(opening.Database(folder, layout)) as database:
        read = database.connection.execute
        return {
            table.name: read(f"SELECT * FROM {table.name}").fetchall() for table in layout.schema().tables
        }


def observe(folder, name):
    """What a program sees of the part of the folder that a file belongs to."""
    rows = read_rows(folder, LAYOUTS[name]) if name in LAYOUTS else None
    look = look_at_node
    if name in ("tasks.db", HOST.file_name, MEMBER.file_name):
        look = look_at_books if name == "tasks.db" else look_at_coalition
    return rows, a2al.testing.run(lambda network: look(network, folder), seed=2, backend="asyncio")


@contextmanager
def warnings_of_damage():
    handler = BufferingHandler(capacity=1000)
    handler.addFilter(lambda record: record.levelno >= logging.WARNING and "damaged" in record.getMessage())
    logging.getLogger("a2al").addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logging.getLogger("a2al").removeHandler(handler)


def choose_flip(random, folder):
    """A file, a position and a bit. Most pages are nearly empty, so it is at or beside a byte in use."""
    [pattern] = random.choices(list(SHARES), SHARES.values())
    path = random.choice(sorted(folder.glob(pattern)))
    data = path.read_bytes()
    position = random.randrange(len(data))
    while not any(data[position : position + 2]):
        position = random.randrange(len(data))
    return path.relative_to(folder), position, random.randrange(8)


def run(home, count, seed=0):
    """Count the flips by their outcome. An error that is not public is raised."""
    sound, trial = write(home), home / "trial"
    random, outcomes, expected = Random(seed), Counter(), {}

    def copy():
        shutil.rmtree(trial, ignore_errors=True)
        return shutil.copytree(sound, trial)

    for _ in range(count):
        file, position, bit = choose_flip(random, sound)
        if file.name not in expected:
            expected[file.name] = observe(copy(), file.name)
        data = bytearray((sound / file).read_bytes())
        data[position] ^= 1 << bit
        (copy() / file).write_bytes(data)
        outcome = _judge(trial, file.name, expected[file.name])
        assert outcome != "silent", f"bit {bit} of byte {position} of {file}"
        outcomes[outcome] += 1
    return outcomes


def _judge(folder, name, expected):
    with warnings_of_damage() as warnings:
        try:
            found = observe(folder, name)
        except a2al.A2ALError as error:
            if type(error).__name__ not in a2al.__all__:
                raise
            return f"raised {type(error).__name__}"
    if found == expected:
        return "repaired" if warnings else "harmless"
    return "set aside" if any("set aside" in record.getMessage() for record in warnings) else "silent"
