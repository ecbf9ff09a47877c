"""Rooms and objects through the public names of the core alone."""

from random import Random

import pytest

from a2al import ObjectRef, Role, TooLarge
from a2al.core import Instant, Malformed, Signer
from a2al.core.objects import ObjectDownload, ObjectHasher, ObjectRefused
from a2al.core.rooms import MemoryReplica, RoomLink, RoomSync, SyncRefused

ALICE, BOB = Signer.from_seed(b"a" * 32), Signer.from_seed(b"b" * 32)
NOW = Instant(0, 1_700_000_000)
ADMITTED = bytes.fromhex("05000101")  # the answer to the admission that precedes the request


def connect():
    alices = MemoryReplica.create(ALICE, "Plans", Random(0), NOW)
    bobs = MemoryReplica(RoomLink.parse(str(alices.link)), BOB)
    return alices, bobs, RoomSync(alices, BOB.aid, dialled=False), RoomSync(bobs, ALICE.aid)


def exchange(one, other, alter=lambda data: data):
    """Carry their bytes one at a time, so that every frame is cut everywhere."""
    for sender, receiver in [(one, other), (other, one)] * 4:
        for write in sender.drain(NOW):
            for byte in alter(write.data):
                receiver.handle_data(bytes([byte]), NOW)
            receiver.handle_data(b"", NOW, ended=write.fin)


def said(replica):
    return [entry.text for entry in replica.entries() if entry.kind == "msg"]


def test_two_replicas_catch_up_and_then_stay_in_step():
    alices, bobs, accepted, dialled = connect()
    alices.invite(BOB.aid, NOW)
    hello = alices.append(b"hello", NOW)
    exchange(accepted, dialled)
    assert accepted.is_synced and dialled.is_synced
    assert (bobs.title, bobs.members()) == ("Plans", {ALICE.aid: Role.CREATOR, BOB.aid: Role.MEMBER})
    reply = bobs.append(b"hi", NOW)
    exchange(accepted, dialled)
    assert said(alices) == said(bobs) == ["hello", "hi"]
    assert [entry.id for entry in alices.entries(after=hello.seq)] == [reply.id]


def test_one_that_is_not_invited_gets_nothing_and_cannot_write():
    _, bobs, accepted, dialled = connect()
    with pytest.raises(SyncRefused):
        exchange(accepted, dialled)
    assert accepted.is_over and not bobs.entries()
    with pytest.raises(ValueError, match="not a member"):
        bobs.append(b"hi", NOW)


def test_an_entry_that_was_altered_on_its_way_is_not_shown():
    alices, bobs, accepted, dialled = connect()
    alices.invite(BOB.aid, NOW)
    alices.append(b"hello", NOW)
    exchange(accepted, dialled, lambda data: data.replace(b"hello", b"jello"))
    assert BOB.aid in bobs.members() and not said(bobs)


def test_bad_arguments_are_refused():
    alices, *_ = connect()
    with pytest.raises(TooLarge):
        alices.append(bytes(2049), NOW)
    with pytest.raises(ValueError, match="itself"):
        alices.append(b"", NOW, kind="invite")
    with pytest.raises(ValueError, match="not a member"):
        alices.invite(ALICE.aid, NOW)
    with pytest.raises(Malformed):
        alices.add_key(b"short")


def test_an_object_is_verified_against_its_id():
    def download(body):
        fetch = ObjectDownload(ref)
        answer = ADMITTED + b"HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\n" + body
        content = b"".join(fetch.feed(bytes([byte])) for byte in answer) + fetch.feed(b"", ended=True)
        return content, fetch.is_verified

    ref = ObjectRef(ObjectHasher(b"right").id)
    assert ref.id.encode() in ObjectDownload(ref).request
    assert download(b"right") == (b"right", True)
    for body in (b"wrong", b"rig"):
        with pytest.raises(ObjectRefused):
            download(body)
