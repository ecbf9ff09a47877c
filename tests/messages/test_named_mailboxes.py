"""Mailboxes that users choose: `mailboxes`, `mailbox_for` and `mailbox_bytes`."""

import re
from contextlib import AsyncExitStack, asynccontextmanager

import anyio
import pytest

import a2al
from a2al._runtime.messages import mailbox_reader, referrals
from a2al.core.dht import outputs, search
from a2al.core.messages import intake, mailbox, mailbox_terms
from tests.support.agents import elsewhere, until
from tests.support.limits import lower
from tests.support.messages import CONFIRMED_S, DAY, all_reach, collect, statuses, texts

pytestmark = pytest.mark.slow

MiB = 2**20


class Team:
    """Strangers' nodes, and the folders of a mailbox, of Alice who sends, and of Bob who is away."""

    def __init__(self, network, folder, strangers):
        self.network = network
        self.folder = folder
        self.strangers = strangers
        self.seeds = [strangers[0].address]
        self.address = None

    @asynccontextmanager
    async def mailbox(self, served=a2al.ANYONE, name="mailbox", **options):
        folder = name and self.folder / name
        options = {"bootstrap": self.seeds, "mailbox_for": served, **options}
        async with elsewhere(self.network, folder, **options) as (node, _):
            self.address = node.address
            yield node

    @asynccontextmanager
    async def run(self, name, **options):
        """An agent behind NAT, so that its node holds nothing for others."""
        options = {"bootstrap": self.seeds, "nat": "port-restricted", **options}
        async with self.network.node(self.folder / name, **options) as self.node:
            yield await self.node.agent(name)

    async def publish(self, name, **options):
        async with self.run(name, **options) as agent:
            return agent.aid

    async def with_strangers(self):
        """The bytes of the parcels that strangers' nodes have."""
        query = "SELECT total(length(data)) FROM parcels"
        stores = [node._services.store for node in self.strangers]
        return sum([await store.run(lambda db: db.execute(query).fetchone()[0]) for store in stores])


@asynccontextmanager
async def team_of(network, folder, strangers=2):
    async with AsyncExitStack() as stack:
        nodes = [await stack.enter_async_context(network.node()) for _ in range(strangers)]
        yield Team(network, folder, nodes)


async def send(agent, peer, count, size=1000):
    return [await agent.notes.send(peer, f"{number}".ljust(size)) for number in range(count)]


async def numbers(agent, count):
    return [int(text) for text in await texts(agent, count)]


async def used(node):
    return (await node.status()).mailbox_quota.used_bytes


async def state_of(node):
    [status] = (await node.status()).mailboxes
    return status.state


async def becomes(node, state):
    async def has_it():
        return await state_of(node) == state

    await until(has_it, timeout=700)


@pytest.fixture
def far_from_every_key(monkeypatch):
    """Make a named mailbox one that no search comes across, as it is in a large network."""
    real = search.SearchEnded

    def without_named(number, sightings, nodes):
        return real(number, sightings, tuple(node for node in nodes if not is_named(node)))

    def is_named(node):
        return node.features & outputs.Features.ON_DISK and not node.features & outputs.Features.CLIENT_MODE

    subscribe = search.Subscriptions.handle_search_ended
    monkeypatch.setattr(search, "SearchEnded", without_named)
    monkeypatch.setattr(
        search.Subscriptions,
        "handle_search_ended",
        lambda self, key, nodes, now: subscribe(self, key, [one for one in nodes if not is_named(one)], now),
    )


async def test_a_recipients_mailbox_is_used_in_place_of_strangers(network, tmp_path, far_from_every_key):
    async with team_of(network, tmp_path) as team:
        bob = await team.publish("bob")
        async with team.mailbox(bob) as box:
            await team.publish("bob", mailboxes=team.address)
            async with team.run("alice") as alice:
                await all_reach(await send(alice, bob, 20), "stored")
            await anyio.sleep(600)  # in which an ordinary holder would have made copies
            assert (await box.status()).mailbox_quota == a2al.MailboxQuota(10 * 2**30, 40960, 40960)
        assert await team.with_strangers() == 0  # and it has handed on nothing at its close
        async with team.mailbox(bob) as box, team.run("bob", mailboxes=team.address) as bob:
            assert await numbers(bob, 20) == list(range(20))
            await becomes(team.node, "ok")
            [status] = (await team.node.status()).mailboxes
            assert status.address == team.address and status.free_bytes > 9 * 2**30
            assert (await box.status()).mailbox_quota.guest_bytes == 0


async def test_a_senders_mailbox_keeps_its_mail_and_strangers_get_a_referral(
    network, tmp_path, far_from_every_key
):
    async with team_of(network, tmp_path) as team:
        bob, alice = await team.publish("bob"), await team.publish("alice")
        async with team.mailbox(alice) as box:
            for _ in range(2):
                async with team.run("alice", mailboxes=team.address) as agent:
                    await all_reach(await send(agent, bob, 10, size=60_000), "stored")
            assert await used(box) > 1_200_000
            assert 0 < await team.with_strangers() < 20_000
        async with team.run("bob") as bob:
            with pytest.raises(TimeoutError):  # the referral must outlast the mailbox's absence
                await bob.inbox.receive(timeout=100)
            async with team.mailbox(alice) as box:
                assert [int(text) for text in await texts(bob, 20, timeout=120)] == 2 * list(range(10))
                await anyio.sleep(5)
                assert await used(box) < 10_000  # the receipts for Alice
                assert await team.with_strangers() == 0


async def test_a_referral_waits_for_space_in_the_inbox(network, tmp_path, far_from_every_key, monkeypatch):
    lower(monkeypatch, intake, "SENDER_BYTES_MAX", 64 * MiB, to=5000)
    async with team_of(network, tmp_path) as team, team.mailbox():
        bob = await team.publish("bob")
        async with team.run("alice", mailboxes=team.address) as alice:
            await all_reach(await send(alice, bob, 12), "stored")
        async with team.run("bob") as agent:
            await anyio.sleep(60)
            assert len(await agent.inbox.list()) == 3
        async with team.run("bob") as agent:
            assert await numbers(agent, 12) == list(range(12))


async def test_a_referral_goes_as_a_note_where_no_mailbox_takes_it(
    network, tmp_path, far_from_every_key, monkeypatch
):
    lower(monkeypatch, mailbox, "MEMORY_BYTES_MAX", 32 * MiB, to=0)
    async with team_of(network, tmp_path) as team, team.mailbox():
        bob = await team.publish("bob")
        async with team.run("alice", mailboxes=team.address) as alice:
            await all_reach(await send(alice, bob, 5), "stored")
        assert await team.with_strangers() == 0
        async with team.run("bob") as agent:
            assert await numbers(agent, 5) == list(range(5))


async def test_a_mailbox_tells_a_running_agent_at_once(network, tmp_path, far_from_every_key):
    async with team_of(network, tmp_path) as team, team.mailbox():
        async with team.run("bob", mailboxes=team.address, nat="symmetric") as bob:
            await anyio.sleep(200)
            async with team.run("alice", nat="symmetric") as alice:  # so that there is no direct path
                began = anyio.current_time()
                await alice.notes.send(bob.aid, "7")
                assert await numbers(bob, 1) == [7]
                assert anyio.current_time() - began < 3


async def test_it_holds_more_than_the_ordinary_quota_and_lists_it_in_pages(network, tmp_path, monkeypatch):
    lower(monkeypatch, mailbox, "PAIR_BYTES_MAX", 8 * MiB, to=10_000)
    lower(monkeypatch, mailbox, "TAGS_LISTED_MAX", 8000, to=16)
    monkeypatch.setattr("a2al._runtime.mailbox.mailbox_sql.TAGS_LISTED_MAX", 16)
    async with team_of(network, tmp_path) as team, team.mailbox() as box:
        bob = await team.publish("bob", mailboxes=team.address)
        async with team.run("alice") as alice:
            await all_reach(await send(alice, bob, 50), "stored")
        async with team.run("alice") as alice:
            [last] = await send(alice, bob, 1)
            await last.wait(until="stored")
            assert set(await statuses(await alice.outbox())) == {"stored"}
        assert await used(box) == 51 * 2048
        async with team.run("bob", mailboxes=team.address) as agent:
            assert await numbers(agent, 51) == [*range(50), 0]


@pytest.mark.limit("Named mailbox")
async def test_a_full_mailbox_is_reported_and_loses_nothing(network, tmp_path, caplog, far_from_every_key):
    async with team_of(network, tmp_path) as team, team.mailbox(mailbox_bytes=20_480) as box:
        bob = await team.publish("bob", mailboxes=team.address)
        async with team.run("alice", mailboxes=team.address) as alice:
            await all_reach(await send(alice, bob, 30), "stored")
            assert (await team.node.status()).mailboxes == [a2al.MailboxStatus(team.address, "full", 0)]
        assert await used(box) == 20_480
        assert f"mailbox at {team.address} is full" in caplog.text
        assert "has no space for what" in caplog.text
        async with team.run("bob", mailboxes=team.address) as agent:
            assert await numbers(agent, 30) == list(range(30))


async def test_a_guests_small_files_wait_there_and_then_with_strangers(network, tmp_path, far_from_every_key):
    files = [bytes([number]) * 100_000 for number in range(4)]
    async with team_of(network, tmp_path) as team:
        bob = await team.publish("bob")
        async with team.mailbox(bob, mailbox_bytes=1_000_000) as box:
            await team.publish("bob", mailboxes=team.address)
            async with team.run("alice") as alice:
                await (await alice.notes.send(bob, file=files[0])).wait_file(timeout=30)
                assert await used(box) > 100_000 and await team.with_strangers() == 0
                for file in files[1:]:
                    await (await alice.notes.send(bob, file=file)).wait_file(timeout=30)
            async with team.run("bob", mailboxes=team.address) as agent:
                for file in files:
                    message = await agent.inbox.receive(timeout=30)
                    assert (await agent.objects.get(message.file)).read_bytes() == file


async def test_a_file_that_a_full_mailbox_refuses_is_blamed_on_that_mailbox(network, tmp_path, caplog):
    async with team_of(network, tmp_path) as team, team.mailbox(mailbox_bytes=MiB) as box:
        bob = await team.publish("bob")
        async with team.run("alice", mailboxes=team.address) as alice:
            delivery = await alice.notes.send(bob, file=bytes(MiB + 1))
            with pytest.raises(TimeoutError, match=f"mailbox at {team.address} is full"):
                await delivery.wait_file(timeout=2)
        assert (await box.status()).mailbox_quota.refusals
    assert caplog.text.count("is full. Its operator can raise `mailbox_bytes`. What") == 1
    assert "ive the node `mailboxes`" not in caplog.text


async def test_a_mailbox_may_name_itself(network, tmp_path, far_from_every_key):
    async with team_of(network, tmp_path) as team:
        bob = await team.publish("bob")
        async with team.mailbox():
            pass
        async with team.mailbox(mailboxes=team.address) as box:
            await all_reach(await send(await box.agent("alice"), bob, 3, size=60_000), "stored")
            assert await state_of(box) == "ok" and await used(box) > 180_000
            async with team.run("bob") as agent:
                assert await numbers(agent, 3) == [0, 1, 2]


async def test_a_referral_stays_for_the_next_run_of_a_member_with_no_folder(
    network, tmp_path, far_from_every_key
):
    identity = a2al.Identity.generate()
    async with team_of(network, tmp_path) as team, team.mailbox():
        options = {"bootstrap": team.seeds, "nat": "port-restricted"}
        async with network.node(**options) as node:
            await node.agent("bob", identity=identity)
        async with team.run("alice", mailboxes=team.address) as alice:
            room = await alice.rooms.create("Log")
            await room.append("hello")
            await room.invite(identity.aid)
        for _ in range(2):
            async with network.node(**options) as node:
                theirs = await (await node.agent("bob", identity=identity)).rooms.join(room.link)
                assert [entry.text for entry in await theirs.read(kind="msg")] == ["hello"]
                await anyio.sleep(5)


async def test_an_absent_mailbox_is_reported_and_loses_nothing(network, tmp_path, caplog, far_from_every_key):
    async with team_of(network, tmp_path) as team:
        async with team.mailbox():
            bob = await team.publish("bob", mailboxes=team.address)
        async with team.run("alice") as alice:
            await all_reach(await send(alice, bob, 5), "stored")
        assert f"Another agent's mailbox at {team.address} does not answer" in caplog.text
        async with team.run("bob", mailboxes=team.address) as agent:
            assert await numbers(agent, 5) == list(range(5))
            await becomes(team.node, "absent")
            async with team.mailbox():
                await becomes(team.node, "ok")
            await becomes(team.node, "absent")


async def test_a_node_that_does_not_serve_the_agent_is_reported(
    network, tmp_path, caplog, far_from_every_key
):
    async with team_of(network, tmp_path) as team, team.mailbox(served=()) as box:
        async with team.run("bob", mailboxes=team.address) as agent:
            bob = agent.aid
            await becomes(team.node, "refusing")
        assert f"does not serve {bob}" in caplog.text
        async with team.run("alice") as alice:
            await all_reach(await send(alice, bob, 2), "stored")
        assert await team.with_strangers() > 0
        assert (await box.status()).mailbox_quota is None


async def test_a_mailbox_with_no_folder_is_not_the_only_holder(network, tmp_path, far_from_every_key):
    async with team_of(network, tmp_path) as team, team.mailbox(name=None) as box:
        bob = await team.publish("bob", mailboxes=team.address)
        async with team.run("alice") as alice:
            await send(alice, bob, 3)
        assert (await box.status()).mailbox_quota == a2al.MailboxQuota(32 * MiB, 6144, 0)
        assert await team.with_strangers() > 6000


async def test_mail_is_fetched_from_a_mailbox_that_is_no_longer_named(network, tmp_path, far_from_every_key):
    async with team_of(network, tmp_path) as team, team.mailbox():
        bob = await team.publish("bob", mailboxes=team.address)
        async with team.run("alice") as alice:
            await all_reach(await send(alice, bob, 3), "stored")
        async with team.run("bob") as agent:
            assert await numbers(agent, 3) == [0, 1, 2]
            assert (await team.node.status()).mailboxes == []


async def test_a_former_mailbox_is_forgotten_when_its_mail_has_expired(network, tmp_path):
    async with team_of(network, tmp_path, strangers=1) as team:
        await team.publish("bob", mailboxes="203.0.113.99:4121")
        async with team.run("bob"):
            await anyio.sleep(CONFIRMED_S)
        for days, count in ((7, 1), (9, 0)):
            network.set_clock(team.strangers[0], days * DAY)
            async with team.run("bob", clock_offset_s=days * DAY):
                await anyio.sleep(3600 + CONFIRMED_S)
                assert len(team.node._services.named_mailboxes.former) == count


@pytest.mark.limit("Guests of a named mailbox")
async def test_guests_get_half_of_the_quota_and_one_address_a_quarter(network, tmp_path, far_from_every_key):
    async with team_of(network, tmp_path) as team:
        bob, alice = await team.publish("bob"), await team.publish("alice")
        async with team.mailbox([bob, str(alice)], mailbox_bytes=16 * 2048) as box:
            await team.publish("bob", mailboxes=team.address)
            for name, parcels in (("eve", 4), ("mallory", 8), ("trudy", 8), ("alice", 14)):
                async with team.run(name) as sender:
                    await all_reach(await send(sender, bob, 6), "stored")
                assert await used(box) == parcels * 2048


@pytest.mark.limit("Parcels of one pair at a named mailbox")
async def test_one_pair_has_only_so_many_parcels(network, tmp_path, monkeypatch, far_from_every_key):
    lower(monkeypatch, mailbox_terms, "PAIR_PARCELS_MAX", 65_536, to=3)
    async with team_of(network, tmp_path) as team, team.mailbox() as box:
        bob = await team.publish("bob", mailboxes=team.address)
        async with team.run("alice") as alice:
            await send(alice, bob, 5)
        assert await used(box) == 3 * 2048


@pytest.mark.limit("Referrals")
async def test_referrals_beyond_the_limits_are_followed_later(
    network, tmp_path, monkeypatch, far_from_every_key
):
    lower(monkeypatch, mailbox_reader, "REFERRALS_MAX", 16_384, to=1)
    lower(monkeypatch, referrals, "FOLLOWED_AT_ONCE", 16, to=1)
    async with team_of(network, tmp_path, strangers=1) as team:
        bob = await team.publish("bob")
        for name in ("alice", "carol"):
            async with team.mailbox(name=f"{name}'s"), team.run(name, mailboxes=team.address) as sender:
                await all_reach(await send(sender, bob, 1), "stored")
        async with team.mailbox(name="carol's"), team.run("bob") as agent:
            with pytest.raises(TimeoutError):
                await agent.inbox.receive(timeout=10)
            async with team.mailbox(name="alice's"):
                await collect(agent, 2, timeout=200)


async def test_a_peer_on_the_internet_cannot_name_a_private_address(network, tmp_path):
    async with team_of(network, tmp_path, strangers=1) as team:
        bob = await team.publish("bob", mailboxes=["127.0.0.1:22", "10.9.9.9:53"])
        network.trace = []
        async with team.run("alice") as alice:
            await all_reach(await send(alice, bob, 1), "stored")
        sent_to = set(re.findall(r"Send\(address=\('([^']+)'", "".join(network.trace)))
        assert sent_to and not sent_to & {"10.9.9.9", "127.0.0.1"}


async def test_an_agent_with_no_folder_keeps_its_inbox_copies_there_too(
    network, tmp_path, far_from_every_key
):
    identity = a2al.Identity.generate()
    async with team_of(network, tmp_path, strangers=1) as team, team.mailbox(), team.run("alice") as alice:
        options = {"bootstrap": team.seeds, "nat": "port-restricted", "mailboxes": team.address}
        async with network.node(**options) as node:
            await node.agent("bob", identity=identity)
            await all_reach(await send(alice, identity.aid, 2))
        await team.strangers[0]._services.store.run(lambda db: db.execute("DELETE FROM parcels").rowcount)
        async with network.node(**options) as node:
            assert await numbers(await node.agent("bob", identity=identity), 2) == [0, 1]


@pytest.mark.limit("Mailboxes of one node")
@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"mailboxes": [f"192.0.2.{n}:4121" for n in range(4)]}, ValueError, "3 addresses"),
        ({"mailboxes": "a" * 50 + "." + "b" * 50 + ":4121"}, ValueError, "96 bytes"),
        ({"mailboxes": "192.0.2.7"}, ValueError, "port"),
        ({"mailboxes": "a0" + "1" * 40}, ValueError, "AIDs go in"),
        ({"mailbox_for": "anyone"}, ValueError, "a2al.ANYONE"),
        ({"mailbox_for": ["bob"]}, a2al.InvalidAID, "bob"),
        ({"mailbox_bytes": -1}, ValueError, "mailbox_bytes"),
    ],
)
def test_a_bad_setting_is_refused(options, error, words):
    with pytest.raises(error, match=words):
        a2al.Node(**options)


async def test_a_mailbox_that_is_also_a_holder_is_not_read_without_end(network, tmp_path, monkeypatch):
    lower(monkeypatch, intake, "SENDER_BYTES_MAX", 64 * MiB, to=5000)
    async with team_of(network, tmp_path, strangers=1) as team, team.mailbox():
        bob = await team.publish("bob", mailboxes=team.address)
        async with team.run("alice") as alice:
            await all_reach(await send(alice, bob, 5), "stored")
        async with team.run("bob", mailboxes=team.address):  # whose inbox has no space for the last two
            await anyio.sleep(30)
            network.trace = []
            await anyio.sleep(30)
            assert "".join(network.trace).count("Send(address=") < 200


async def test_a_referral_outlasts_a_mailbox_that_has_lost_its_disk(network, tmp_path, far_from_every_key):
    async with team_of(network, tmp_path) as team:
        bob = await team.publish("bob")
        async with team.mailbox(name="one") as one:
            async with (
                team.mailbox(name="two") as two,
                team.run("alice", mailboxes=[one.address, two.address]) as alice,
            ):
                await all_reach(await send(alice, bob, 3), "stored")
            await one._services.store.run(lambda db: db.execute("DELETE FROM parcels").rowcount)
            async with team.run("bob") as agent:
                await anyio.sleep(30)
                async with team.mailbox(name="two"):
                    await collect(agent, 3, timeout=200)


async def test_no_referral_names_an_address_that_its_recipient_cannot_reach(
    network, tmp_path, far_from_every_key
):
    async with team_of(network, tmp_path) as team:
        bob = await team.publish("bob")
        async with elsewhere(
            network, tmp_path / "box", bootstrap=team.seeds, nat="full-cone", mailbox_for=a2al.ANYONE
        ) as (box, _):
            on_lan = f"{network._computer(box).host}:{box._services.dht.mux.bound[1]}"
            async with team.run("alice", nat=box, bootstrap=on_lan, mailboxes=on_lan) as alice:
                await all_reach(await send(alice, bob, 3), "stored")
            async with team.run("bob") as agent:
                assert await numbers(agent, 3) == [0, 1, 2]
