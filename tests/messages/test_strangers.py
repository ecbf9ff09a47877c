"""Fresh AIDs at one address cannot use up what all strangers share: an inbox, its requests, or a holder."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import pytest
from attrs import evolve

import a2al
from a2al._runtime.mailbox import mailbox_sql
from a2al.core import Malformed, cbor
from a2al.core.dht.messages import NodeContact
from a2al.core.messages import contacts, intake, mailbox, routes
from a2al.core.messages.handover import CopyTracker
from a2al.core.messages.letters import Letter, LetterKind, LetterVerdict
from tests.messages.test_handover import count_held, parcel_from
from tests.messages.test_mailbox import ask_mailbox
from tests.support.agents import nodes
from tests.support.crowd import crowd_of
from tests.support.limits import lower
from tests.support.messages import all_reach, befriend, collect, reaches, sleeper

pytestmark = pytest.mark.slow

MIB = 2**20
BODY = bytes(1000)  # too large for the DHT
NOTE = intake.charge(BODY)
INBOX = "Inbox, of messages not done, each counted with 256 bytes more"
COPIES = "Copies between holders"


async def fresh(node, count):
    return [await node.agent(f"fresh {number}") for number in range(count)]


async def senders(agent):
    return [message.sender for message in await agent.inbox.list()]


@pytest.mark.limit(INBOX)
@pytest.mark.parametrize(("is_direct", "share"), [(True, 5), (False, 4)], ids=["direct", "by holders"])
async def test_one_address_leaves_room_in_an_inbox_and_loses_nothing(network, monkeypatch, is_direct, share):
    lower(monkeypatch, intake, "ORIGIN_BYTES_MAX", 64 * MIB, to=4 * NOTE + 16)
    lower(monkeypatch, intake, "STRANGERS_BYTES_MAX", 256 * MIB, to=8 * NOTE)
    async with (
        nodes(network, 2),
        network.node() as home,
        network.node(nat="symmetric") as crowd,
        network.node(nat="symmetric") as elsewhere,
    ):
        bob, carol = await home.agent("bob"), await elsewhere.agent("carol")
        if not is_direct:
            network.cut(home, crowd)
            network.cut(home, elsewhere)
        for agent in await fresh(crowd, 3):
            for _ in range(3):
                await agent.notes.send(bob.aid, BODY)
        await anyio.sleep(60)
        assert len(await senders(bob)) == share
        await (await carol.notes.send(bob.aid, BODY)).wait(timeout=30)
        assert (await senders(bob))[share:] == [carol.aid]
        assert len({message.id for message in await collect(bob, 10, timeout=400)}) == 10


@pytest.mark.limit(INBOX)
async def test_mail_is_still_charged_to_its_address_after_holders_have_handed_it_on(
    network, tmp_path, monkeypatch
):
    lower(monkeypatch, intake, "ORIGIN_BYTES_MAX", 64 * MIB, to=3 * NOTE - 1)
    async with crowd_of(network, 1) as holders:
        bob = await sleeper(network, tmp_path)
        async with network.node() as crowd:
            await all_reach([await one.notes.send(bob, BODY) for one in await fresh(crowd, 3)], "stored")
        async with network.node() as node:
            await all_reach([await (carol := await node.agent("carol")).notes.send(bob, BODY)], "stored")
        for _ in range(2):
            await holders.add()
            await anyio.sleep(5)
            await holders.close(holders.nodes[0])
        async with network.node(tmp_path) as node:
            await anyio.sleep(10)
            came = await senders(await node.agent("bob"))
    assert len(came) == 3 and carol.aid in came


@pytest.mark.limit(INBOX)
async def test_what_contacts_send_takes_none_of_the_strangers_room(network, monkeypatch):
    lower(monkeypatch, intake, "STRANGERS_BYTES_MAX", 256 * MIB, to=NOTE)
    async with network.node() as node:
        alice, bob, carol = await fresh(node, 3)
        await befriend(alice, bob)
        await all_reach([await one.notes.send(bob.aid, BODY) for one in (alice, alice, carol)])


@pytest.mark.limit(INBOX)
def test_no_story_about_routes_gets_one_address_more_or_shuts_out_a_sender_that_comes_itself():
    def fill(route):
        """Return how many notes of 1 MiB are taken by this route."""
        count = 0
        while count < 256 and intake.decide(view(route), letter).verdict is LetterVerdict.TAKEN:
            count += 1
            for account in [f"sender {route[0]}", *(f"holder {origin}" for origin in route[1:])]:
                used[account] = used.get(account, 0) + MIB
        return count

    def view(route):
        return intake.IntakeFacts(a2al.ContactState.NONE, 0, False, intake.InboxUsage(origins=used), route)

    letter, used = Letter("", LetterKind.NOTE, 1, 1, bytes(MIB - 256)), {}
    assert [fill(("liar", holder)) for holder in ("first", "second")] == [64, 0]
    assert [fill(("victim", "liar", "first")), fill(("first", "liar")), fill(("liar",))] == [12, 0, 4]
    assert [fill(("honest", "first")), fill(("victim",))] == [4, 68]
    used = {}
    assert [fill(("victim", "liar")), fill(("other", "liar")), fill(("victim",))] == [64, 16, 16]


@pytest.mark.limit("Requests waiting")
async def test_requests_left_with_holders_push_out_only_their_own_address(network, tmp_path, monkeypatch):
    lower(monkeypatch, contacts, "WAITING_PER_ORIGIN_MAX", 32, to=2)
    lower(monkeypatch, contacts, "WAITING_MAX", 256, to=4)
    async with nodes(network, 2):
        bob = await sleeper(network, tmp_path)
        async with network.node() as node:
            await (carol := await node.agent("carol")).contacts.request(bob)
        async with network.node() as crowd:
            for agent in await fresh(crowd, 5):
                await agent.contacts.request(bob)
                await anyio.sleep(2)
        async with network.node(tmp_path) as node:
            await reaches(awake := await node.agent("bob"), agent.aid, "in_pending")
            waiting = [one.aid for one in await awake.contacts.list()]
    assert len(waiting) == 3 and carol.aid in waiting


@pytest.mark.limit("Requests waiting")
def test_a_holder_that_makes_up_routes_pushes_out_only_its_own_requests():
    honest = [("10.0.0.1", "holder"), ("10.0.0.2", "holder"), ("dht",)]
    made_up = [(f"made up {number}", "liar", "holder") for number in range(253)]
    assert contacts.displaced(honest + made_up[:-1], made_up[-1]) is None
    assert contacts.displaced(honest + made_up, ("another", "liar", "holder")) == 3
    assert contacts.displaced(honest + [("dht",)] * 253, ("10.0.0.3",)) == 2
    in_its_name = ("10.0.0.1", "liar", "holder")
    assert contacts.displaced(honest + [in_its_name] * 31, in_its_name) == 3


@pytest.mark.limit(COPIES)
async def test_mail_left_at_several_holders_leaves_room_for_copies_of_others(network, monkeypatch):
    async def copy(bringer, route, count):
        """Return how many are refused."""
        senders = [a2al.Identity.generate() for _ in range(count)]
        offered = tuple(evolve(parcel_from(one, bob, 1, one.issued_at), route=route) for one in senders)
        answer = await ask_mailbox(await bringer.agent("x"), holder, mailbox.CopyRequest(bob.aid, offered))
        return len(mailbox.LackingReply.read(answer).digests)

    lower(monkeypatch, mailbox, "ORIGIN_BYTES_MAX", 24 * MIB, to=24 * mailbox.CHARGE_MIN_BYTES)
    lower(monkeypatch, mailbox, "RECIPIENT_BYTES_MAX", 32 * MIB, to=32 * mailbox.CHARGE_MIN_BYTES)
    monkeypatch.setattr(mailbox, "MEMORY_BYTES_MAX", 32 * mailbox.CHARGE_MIN_BYTES)
    bob = a2al.Identity.generate()
    async with nodes(network, 4) as (holder, first, second, crowd):
        address = crowd.address.split(":")[0]
        assert [await copy(first, (address,), 25), await copy(second, (address,), 1)] == [1, 1]
        assert await copy(crowd, ("192.0.2.1",), 5) == 1
        await ask_mailbox(
            await crowd.agent("x"),
            holder,
            mailbox.DepositRequest(bob.aid, (mailbox.Parcel(bytes(16), 9, b"x"),)),
        )
        assert await count_held(holder, bob.aid) == 28
        assert await copy(first, ("192.0.2.2",), 4) == 0


def test_holders_that_refused_some_mail_are_tried_again_as_soon_as_another_vanishes():
    def best_but(addresses):
        return [None, *(one for one in live if one.address not in addresses)][:4]

    live = [NodeContact(a2al.Identity.generate().aid, ("10.0.0.1", port)) for port in range(1, 6)]
    replicas = CopyTracker()
    for contact in live:
        replicas.handle_failure(contact, now=0)
    assert replicas.behind(best_but, live.__contains__, now=1) == []
    live.pop(0)
    assert replicas.behind(best_but, live.__contains__, now=2) == live[:3]


@pytest.mark.limit(COPIES)
async def test_a_holder_keeps_the_nearest_origins_and_its_pages_fit_a_frame(network):
    alice, bob = a2al.Identity.generate(), a2al.Identity.generate()
    told = tuple(f"{number:032}" for number in range(4))
    async with network.node() as holder, network.node() as other:
        asker, size = await other.agent("bob", identity=bob), mailbox.PAGE_BYTES_MAX // 128
        junk = tuple(mailbox.Parcel(number.to_bytes(16), 9, bytes(size), told) for number in range(128))
        copy = evolve(parcel_from(alice, bob, 1, alice.issued_at), route=told)
        await ask_mailbox(asker, holder, mailbox.CopyRequest(bob.aid, (copy,)))
        await ask_mailbox(asker, holder, mailbox.DepositRequest(bob.aid, junk[:2]))
        page = mailbox.ParcelPage.read(await ask_mailbox(asker, holder, mailbox.CollectRequest()))
        address = other.address.split(":")[0]
        assert list(page.routes.values()) == [(*told[1:], address), (address,), (address,)]

        def fill(db):
            for parcel in junk:
                mailbox_sql.add_parcel(db, alice.aid, bob.aid, address, parcel, 0, is_copy=True)
            return mailbox_sql.page(db, alice.aid, 0, mailbox.PAGE_BYTES_MAX)

        page = await holder._services.store.run(fill)
        assert page.next_bytes == size and len(cbor.encode(page.fields())) <= 192 * 1024 + 64 * 128


@pytest.mark.parametrize("text", ["1 2 3 4 5", "1 1", "dht", "1" * 33])
def test_a_route_that_no_holder_would_tell_is_refused(text):
    with pytest.raises(Malformed, match="route"):
        routes.read(text)


async def test_the_accounts_of_an_earlier_folder_come_out_even(network, tmp_path):
    def accounts():
        with closing(sqlite3.connect(tmp_path / "ada" / "node.db")) as db:
            return dict(db.execute("SELECT peer, sum(bytes) FROM inbox_usage GROUP BY peer"))

    shutil.copytree(Path(__file__).parents[1] / "folders" / "format-6" / "ada", tmp_path / "ada")
    async with network.node(tmp_path / "ada"):
        pass
    assert 0 < accounts()[b"strangers"] <= accounts()[b""]
    async with network.node(tmp_path / "ada") as node:
        for agent in await node.agents():
            for message in await agent.inbox.list():
                await message.done()
    assert set(accounts().values()) == {0}
