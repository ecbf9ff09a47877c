"""What a tombstone cannot do. The members that send them here are aioquic, which says what it is told."""

import anyio
import pytest
from attrs import evolve

import a2al
from a2al.core.rooms import frames, history
from a2al.core.rooms.entries import AuthorKey, Tombstone, retraction_body, write_pairs
from a2al.core.rooms.frames import FrameType, Have
from tests.rooms.test_refusals import Scene, scene
from tests.support.agents import local_node
from tests.support.history import write
from tests.support.rooms import admit, agreed, said

__all__ = ["scene"]

pytestmark = [pytest.mark.anyio, pytest.mark.slow]


def claim(id, content, author, *, witness=None, signed_by=None, **changes):
    """A retraction by `author`, and a tombstone which says that the entry was that author's."""
    content = evolve(content, author=bytes(author.aid), **changes)
    retraction = write(
        author, "retract", [id], reply_to=id, body=retraction_body(content), signed_by=signed_by
    )
    return retraction, Tombstone.sign(content, retraction, witness or author)


async def introduce(scene):
    """Bob learns a member's key as it connects."""
    for member in (scene.eve, scene.vic):
        await scene.say(member, scene.prefix + Have((), 0).encode() + frames.frame(FrameType.DONE))
    return scene.eve._signer, scene.vic._signer


async def test_a_tombstone_without_the_right_takes_no_place_and_erases_nothing(scene):
    (eve, vic), stranger = await introduce(scene), a2al.Identity.generate()._signer
    held = write(vic, "msg", await scene.head(), body=b"held")
    lacked = write(vic, "msg", [held], body=b"lacked")
    await scene.push(scene.vic, held)
    true_retraction, true = claim(lacked.id, lacked.content, vic)
    keys = write(
        eve, "x.key", [held], body=write_pairs([AuthorKey(b"", stranger.key.public, stranger.proof)])
    )
    false = [
        claim(held.id, held.content, eve)[1],
        claim(lacked.id, lacked.content, vic, witness=eve, signed_by=eve)[1],
        claim(lacked.id, lacked.content, stranger)[1],
        claim(lacked.id, lacked.content, eve, kind="grant_admin")[1],
        Tombstone.sign(evolve(lacked.content, parents=()), true_retraction, eve),
        Tombstone.sign(evolve(lacked.content, author=bytes(eve.aid)), true_retraction, eve),
        evolve(true, signature=bytes(64)),
        evolve(true, content=lacked.content),
    ]
    before = (await scene.room.status()).entries
    await scene.push(scene.eve, keys, claim(held.id, held.content, eve)[0], *false)
    assert (await said(scene.room), (await scene.room.status()).entries) == (["held"], before + 2)
    await scene.push(scene.eve, true)
    assert await said(scene.room) == ["held", ""]


async def test_an_entry_that_a_false_tombstone_hid_comes_back_from_any_member_that_has_it(scene):
    eve, vic = await introduce(scene)
    async with local_node(bootstrap=scene.node.address) as node:
        late = await admit(scene.room, cy := await node.agent("cy"))
        await agreed([late, scene.room])
        # Vic's two entries reach Bob only once Cy has taken Eve's word for the second, and passed it on.
        first = write(vic, "msg", root := await scene.head(), body=b"first")
        second = write(vic, "msg", [first], body=b"second", to=(bytes(cy.aid),))
        at_cy = Scene()
        at_cy.node, at_cy.bob, at_cy.prefix = node, cy, scene.prefix
        await at_cy.push(scene.eve, *claim(second.id, second.content, eve, parents=tuple(root), to=()))
        await agreed([late, scene.room])
        assert await said(scene.room) == [""]
        await late.mark_read()
        events, follower = cy.events(), late.follow(kind="msg")
        await scene.push(scene.vic, first, second)
        with anyio.fail_after(15):  # sooner than Cy would ask again
            assert [(await anext(follower)).text for _ in range(2)] == ["first", "second"]
            while not isinstance(event := await anext(events), a2al.RoomMentioned):
                pass
        assert (event.entry, event.peer) == (second.id.hex(), vic.aid)
        assert await late.unread() == len(await late.read(after=await late.cursor()))


async def test_a_tombstone_on_hearsay_is_asked_about_and_a_removal_that_it_hid_takes_effect(scene):
    eve, vic = await introduce(scene)
    departure = write(vic, "revoke", await scene.head(), about=vic)
    retraction, tombstone = claim(departure.id, departure.content, eve, kind="msg")
    await scene.push(scene.eve, tombstone, retraction)
    assert vic.aid in await scene.room.members()
    answer = await scene.say(scene.vic, scene.prefix + Have((retraction.id,), 9, ()).encode())
    assert frames.write_want([departure.id]) in answer
    await scene.push(scene.vic, departure)
    assert (vic.aid in await scene.room.members(), await said(scene.room)) == (False, [])


async def test_of_two_tombstones_an_admins_prevails_and_our_own_always_does(scene):
    async def authors():
        return [entry.author for entry in await scene.room.read(kind="msg", canonical=True)]

    eve, vic = await introduce(scene)
    seen = write(eve, "msg", await scene.head(), body=b"seen")
    unseen = write(vic, "msg", [seen], body=b"unseen")
    true, false = (claim(unseen.id, unseen.content, author) for author in (vic, eve))
    await scene.push(scene.eve, seen, claim(seen.id, seen.content, eve)[0], *false)
    await scene.push(scene.vic, *true)
    assert await authors() == [eve.aid, eve.aid]
    await scene.room.grant_admin(vic.aid)
    await scene.push(scene.vic, *true, *claim(seen.id, seen.content, vic))
    await scene.push(scene.eve, *false)
    assert await authors() == [eve.aid, vic.aid]


async def test_a_retraction_whose_digest_is_false_hides_its_entry_and_leaves_newcomers_no_gap(scene):
    eve, _ = await introduce(scene)
    entry = write(eve, "msg", await scene.head(), body=b"Eve's")
    await scene.push(scene.eve, entry, claim(entry.id, entry.content, eve, ts=1)[0])
    late = await admit(scene.room, await scene.node.agent("late"))
    assert (await said(late), (await late.status()).hidden) == ([""], {})


async def test_an_entry_counts_against_the_size_of_the_room_when_it_replaces_a_tombstone(scene, monkeypatch):
    eve, vic = await introduce(scene)
    entry = write(vic, "msg", await scene.head(), body=b"x" * 2048)
    await scene.push(scene.eve, claim(entry.id, entry.content, eve)[1])
    replica = (await scene.room._room_manager.get(bytes.fromhex(scene.room.id))).replica
    with monkeypatch.context() as patch:
        patch.setattr(history, "BYTES_MAX", replica.state.size_bytes + 1000)
        await scene.push(scene.eve, entry)
        assert await said(scene.room) == [""]
    await scene.push(scene.eve, entry)
    assert await said(scene.room) == ["x" * 2048]


async def test_a_tombstone_in_a_cycle_holds_up_nothing_that_follows(scene):
    eve, vic = await introduce(scene)
    entry = write(eve, "msg", await scene.head(), body=b"x")
    retraction = write(eve, "retract", [entry], reply_to=entry.id)  # with no digest, as a2ald writes it
    later = write(vic, "msg", [retraction, *entry.content.parents], body=b"later")
    for parents in ((entry.id,), (retraction.id,)):
        await scene.push(scene.eve, Tombstone.sign(evolve(entry.content, parents=parents), retraction, eve))
    await scene.push(scene.vic, retraction, later)
    assert "later" in await said(scene.room)


async def test_an_entry_does_not_show_again_between_its_tombstone_and_its_retraction(scene):
    _, vic = await introduce(scene)
    entry = write(vic, "msg", await scene.head(), body=b"the password")
    await scene.push(scene.vic, claim(entry.id, entry.content, vic)[1])
    await scene.push(scene.eve, entry)
    assert [one.body for one in await scene.room.read() if one.id == entry.id.hex()] == [b""]


async def test_a_retraction_that_races_its_authors_removal_still_erases(scene):
    _, vic = await introduce(scene)
    entry = write(vic, "msg", await scene.head(), body=b"the password")
    await scene.push(scene.vic, entry)
    await scene.room.remove(scene.vic.aid)
    await scene.push(scene.eve, claim(entry.id, entry.content, vic)[0])
    assert [one.body for one in await scene.room.read() if one.id == entry.id.hex()] == [b""]


async def test_a_correction_is_remembered_for_later_streams(scene):
    eve, vic = await introduce(scene)
    entry = write(vic, "msg", await scene.head(), body=b"true")
    await scene.push(scene.eve, claim(entry.id, entry.content, eve)[1])
    await scene.push(scene.vic, entry)
    (await scene.room._replica())._on_failure()  # which has it loaded afresh
    assert (await scene.room._replica()).history.corrections == [entry.id]
