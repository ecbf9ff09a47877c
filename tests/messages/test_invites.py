"""Invites: one line of text that makes two agents contacts."""

import textwrap
import urllib.parse

import anyio
import pytest

import a2al
from tests.support.agents import local_node, nodes, pair, until
from tests.support.messages import DAY, contact_state, reaches, texts
from tests.support.reference import free_port

pytestmark = pytest.mark.slow


async def exchange_words(alice, bob):
    await alice.chat(bob.aid).send("ping")
    assert await texts(bob, 1) == ["ping"]
    await bob.chat(alice.aid).send("pong")
    assert await texts(alice, 1) == ["pong"]


@pytest.mark.anyio
async def test_two_networks_gain_a_contact_that_lasts_and_stay_apart(tmp_path):
    async with local_node() as seed_a, local_node() as seed_b:
        for life, port in enumerate([0, 0, free_port()]):
            async with (
                local_node(tmp_path / "a", bootstrap=seed_a.address) as node_a,
                local_node(tmp_path / "b", bootstrap=seed_b.address, listen=f"127.0.0.1:{port}") as node_b,
            ):
                alice, bob = await node_a.agent("alice"), await node_b.agent("bob")
                await alice.advertise("private.thing")
                if life == 0:
                    invite = await alice.contacts.invite(name="Bob at work")
                    assert invite.split() == [invite]
                    assert await bob.contacts.add(invite) == a2al.Contact(alice.aid, "alice", "mutual", "", 0)
                    assert await alice.contacts.list() == [
                        a2al.Contact(bob.aid, "Bob at work", "mutual", "", 0)
                    ]
                await exchange_words(alice, bob)
                assert [(await node.status()).peers for node in (node_a, node_b)] == [1, 1]
                assert await bob.discover("private.thing") == []
                with pytest.raises(a2al.PeerNotFound):
                    await (await node_b.agent("dave")).fetch(alice.aid, "/")
                with pytest.raises(a2al.PeerNotFound):
                    await (await seed_b.agent("carol")).resolve(alice.aid)


async def test_a_contact_of_another_network_that_moves_while_we_are_off_finds_us_again(network, tmp_path):
    def apart(name, port):
        node = network.node(tmp_path / name, port=port)
        return a2al.Node(
            tmp_path / name,
            listen=":".join(map(str, node._settings.listen)),
            transport=node._settings.transport,
        )

    async with apart("a", 1) as node_a, apart("b", 1) as node_b:
        await (await node_b.agent("bob")).contacts.add(await (await node_a.agent("alice")).contacts.invite())
    async with apart("a", 2) as node_a:
        alice = await node_a.agent("alice")
        await anyio.sleep(600)
        async with apart("b", 1) as node_b:
            await (await node_b.agent("bob")).chat(alice.aid).send("where are you?")
            # She says that she is back at once, after 5 minutes, and after another 80.
            assert await texts(alice, 1, timeout=80 * 60) == ["where are you?"]


PASTES = {
    "wrapped": lambda line: "\r\n".join(textwrap.wrap(line, 40)),
    "quoted in a reply": lambda line: "\n".join(f"> {part}" for part in textwrap.wrap(line, 60)),
    "in a sentence": lambda line: f"Hi! Here's my invite: `{line}`. See you at 5",
    "invisible characters": lambda line: "\ufeff" + "\u200b\u00ad".join(textwrap.wrap(line, 17)) + "\u00a0",
    "flowed by a mail program": lambda line: "=\n".join(textwrap.wrap(line, 75)),
    "under a subject line": lambda line: f"Subject: {line[:30]}...\n\n{line}",
    "from a URL": urllib.parse.quote,
    "in capitals": str.upper,
}


async def test_an_invite_survives_being_pasted(network):
    async with nodes(network, 2) as (home, away):
        alice = await home.agent("alice")
        for name, paste in PASTES.items():
            contact = await (await away.agent(name)).contacts.add(
                paste(await alice.contacts.invite()), name="A"
            )
            assert (contact.name, contact.state) == ("A", "mutual"), name
        assert {contact.name for contact in await alice.contacts.list()} == set(PASTES)


async def test_a_used_expired_or_damaged_invite_says_which(network):
    async with nodes(network, 2) as (home, away):
        alice, bob, carol = await home.agent("alice"), await away.agent("bob"), await away.agent("carol")
        used, brief, fresh = [await alice.contacts.invite(lifetime=life) for life in (DAY, 60, DAY)]
        await bob.contacts.add(used)
        await anyio.sleep(61)
        for agent, invite, reason, words in [
            (carol, used, "used", "has been used"),
            (bob, used, "used", "has been used"),
            (carol, brief, "expired", "has expired"),
            (carol, fresh[:-9], "damaged", "last 9 characters are missing"),
            (carol, fresh[:40] + ("b" if fresh[40] == "a" else "a") + fresh[41:], "damaged", "changed"),
            (carol, str(alice.aid), "damaged", "should begin with"),
            (carol, "", "damaged", "should begin with"),
            (alice, fresh, "own", "made the invite itself"),
        ]:
            with pytest.raises(a2al.InvalidInvite, match=words) as error:
                await agent.contacts.add(invite)
            assert error.value.reason == reason
        assert (await carol.contacts.list(), await contact_state(alice, carol.aid)) == ([], "none")
        await exchange_words(alice, bob)
        assert (await carol.contacts.add(fresh)).state == "mutual"


async def test_of_two_that_race_for_an_invite_one_wins(network):
    async def add(agent):
        try:
            outcomes.append((await agent.contacts.add(invite)).state)
        except a2al.InvalidInvite as error:
            outcomes.append(error.reason)

    async with nodes(network, 3) as (home, *others):
        invite, outcomes = await (await home.agent("alice")).contacts.invite(), []
        async with anyio.create_task_group() as group:
            for agent in [await node.agent("guest") for node in others]:
                group.start_soon(add, agent)
        assert sorted(outcomes) == ["mutual", "used"]


async def test_an_invite_of_a_maker_that_is_away_completes_when_it_wakes(network, tmp_path):
    async with nodes(network, 3) as (home, *_):
        async with network.node(tmp_path) as node:
            invite = await (await node.agent("alice")).contacts.invite(name="Bob")
        bob = await home.agent("bob")
        contact = await bob.contacts.add(invite)
        assert (contact.state, contact.name) == ("out_pending", "alice")
        await bob.chat(contact.aid).send("there yet?")
        async with network.node(tmp_path) as node:
            alice = await node.agent("alice")
            assert await texts(alice, 1) == ["there yet?"]
            assert [one.name for one in await alice.contacts.list()] == ["Bob"]
            await reaches(bob, alice.aid, "mutual")


async def test_an_invite_that_its_maker_has_no_record_of_is_refused(network):
    async with network.node() as home:
        async with network.node() as node:
            invite, identity = await (alice := await node.agent("alice")).contacts.invite(), alice.identity
        async with network.node() as node:
            await node.agent("alice", identity=identity)
            with pytest.raises(a2al.InvalidInvite, match="no record"):
                await (await home.agent("bob")).contacts.add(invite)


async def test_a_blocked_peer_gains_nothing_by_an_invite_and_does_not_spend_it(network):
    async with pair(network) as (alice, bob):
        invite = await alice.contacts.invite()
        await alice.contacts.block(bob.aid)
        assert (await bob.contacts.add(invite)).state == "out_pending"
        assert await contact_state(alice, bob.aid) == "blocked"
        await alice.contacts.unblock(bob.aid)
        assert (await bob.contacts.add(invite)).state == "mutual"
        await until(lambda: alice.contacts.list())
        await exchange_words(alice, bob)
