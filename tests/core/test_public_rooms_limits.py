"""The public rooms and objects of the core, given a user's mistakes and a peer's excesses."""

from random import Random

import pytest

from a2al import ObjectRef, TooLarge
from a2al.core import Instant, Malformed, Signer
from a2al.core.objects import ObjectDownload, ObjectHasher, ObjectRefused
from a2al.core.rooms import MemoryReplica, RoomLink, RoomSync, frames

ALICE, BOB = Signer.from_seed(b"a" * 32), Signer.from_seed(b"b" * 32)
NOW = Instant(0, 1_700_000_000)


@pytest.fixture
def replica():
    return MemoryReplica.create(ALICE, "Plans", Random(0), NOW)


def test_a_creator_cannot_write_to_an_empty_replica_where_nobody_would_see_it(replica):
    empty = MemoryReplica(replica.link, ALICE)
    with pytest.raises(ValueError, match="still empty"):
        empty.append(b"hello", NOW)
    with pytest.raises(ValueError, match="still empty"):
        empty.invite(BOB.aid, NOW)


def test_a_time_in_nanoseconds_is_refused_and_leaves_the_replica_readable(replica):
    before = replica.entries()
    with pytest.raises(ValueError, match="in seconds"):
        replica.append(b"hello", Instant(0, NOW.wall * 1e9))
    with pytest.raises(TypeError, match="Instant"):
        replica.append(b"hello", NOW.wall)
    assert replica.entries() == before


def test_a_link_that_was_put_together_wrongly_is_refused(replica):
    with pytest.raises(ValueError, match="32 bytes"):
        MemoryReplica(RoomLink(ALICE.aid, b"short"), BOB)
    with pytest.raises(TypeError, match="bytes"):
        MemoryReplica(RoomLink(ALICE.aid, replica.link.room.hex()), BOB)


def test_a_stranger_that_is_refused_leaves_nothing_behind(replica):
    sync = RoomSync(replica, BOB.aid, dialled=False)
    sync.handle_data(frames.MAGIC + replica.link.room, NOW)
    assert sync.is_over and not replica._peers


def test_wants_that_come_together_are_answered_once(replica):
    replica.invite(BOB.aid, NOW)
    entry = replica.append(b"hello", NOW)
    sync = RoomSync(replica, BOB.aid)
    sync.handle_data(frames.Have((), 0, landmarks=()).encode(), NOW)
    sync.drain(NOW)
    sync.handle_data(frames.write_want([bytes.fromhex(entry.id)]) * 100, NOW)
    assert b"".join(write.data for write in sync.drain(NOW)).count(b"hello") == 1


def test_a_first_frame_that_is_cut_short_is_not_taken_for_a_refusal(replica):
    with pytest.raises(Malformed):
        RoomSync(replica, BOB.aid).handle_data(bytes([frames.FrameType.HAVE, 0]), NOW, ended=True)


def test_max_bytes_also_bounds_a_size_that_a_peer_has_declared():
    ref = ObjectRef(ObjectHasher(b"content").id, size=2**50)
    with pytest.raises(TooLarge):
        ObjectDownload(ref, max_bytes=1000)


def test_a_refusal_names_the_object():
    ref = ObjectRef(ObjectHasher(b"content").id)
    with pytest.raises(ObjectRefused, match=f"did not give {ref.id}: it denies this agent"):
        ObjectDownload(ref).feed(bytes.fromhex("05000100"))
