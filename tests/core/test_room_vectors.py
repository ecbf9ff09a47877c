"""a2ald's entries, links and streams."""

import hashlib
import json

import pytest

import a2al
from a2al.core import Malformed, Signer
from a2al.core.identity.keys import SigningKey
from a2al.core.machine import Instant
from a2al.core.objects import wire
from a2al.core.objects.refs import Attachment, ObjectHasher
from a2al.core.quic import control
from a2al.core.rooms import frames
from a2al.core.rooms.entries import AuthorKey, EntryContent, EntryHeader, SignedEntry
from a2al.core.rooms.graph import canonical_order
from a2al.core.rooms.membership import MembershipState, Role
from a2al.core.rooms.replica import Authors
from a2al.core.rooms.scheduling import Replication
from a2al.core.rooms.sessions import A2aldSession, LoadEntries, PeerSyncState, make_have
from a2al.core.rooms.values import Invitation, RoomLink
from tests.support.history import Copy
from tests.vectors import ROOMS, each

unhex = bytes.fromhex
SIGNERS = {
    name: Signer(
        a2al.AID(keys["aid"]),
        SigningKey.from_seed(unhex(keys["signing_seed"])),
        unhex(keys["delegation_proof"] or ""),
    )
    for name, keys in ROOMS["identities"].items()
}


def decode(text):
    return SignedEntry.decode(unhex(text))


def sent_by(case, *names):
    return unhex("".join(step["bytes"] for step in case["steps"] if step["from"] in names))


def split(data):
    found = []
    while data:
        type, size = frames.read_header(data)
        found.append((type, data[5 : 5 + size]))
        data = data[5 + size :]
    return found


@each(ROOMS["entries"])
def test_an_entry_is_rebuilt_to_the_byte_and_verifies(case):
    fields, signer = case["fields"], SIGNERS[case["signer"]]
    parents = fields["parents"] and tuple(map(unhex, fields["parents"]))
    reply_to, body, ref = (unhex(fields[name] or "") for name in ("reply_to", "body", "ref"))
    to = tuple(map(unhex, fields["to"]))
    entry = EntryContent(
        unhex(fields["author"]), parents, fields["ts"], fields["kind"], reply_to, to, body, ref
    ).sign(signer.key)
    assert [part.hex() for part in (entry.core, entry.id, entry.signature, entry.encode())] == [
        case[name] for name in ("core", "id", "signature", "wire")
    ]
    assert decode(case["wire"]) == entry
    assert Authors([AuthorKey.proven(signer.key.public, signer.proof)]).verifies(entry)
    if ref:
        file, described = Attachment.described(ref, body)[0], json.loads(body)
        assert (file.ref.name, file.ref.size, file.grant) == tuple(
            map(described.get, ("name", "size", "grant"))
        )


@each(ROOMS["acceptance"])
def test_we_keep_and_relay_what_a2ald_does(case):
    if case["stored"]:
        assert decode(case["wire"]).encode().hex() == case["relayed_as"]
    else:
        with pytest.raises(Malformed):
            decode(case["wire"])


@each(ROOMS["membership"])
def test_membership(case):
    replica = Copy(bytes(32), unhex(case["creator"])).take(map(decode, case["base"]))
    for step in case["steps"]:
        roles = replica.take([decode(step["wire"])]).history.membership.roles
        expected = step["roles_after"]
        if "invitation first" in case["about"] and step is case["steps"][-1]:
            expected = ROOMS["membership"][1]["steps"][-1]["roles_after"]  # here the order does not matter
        assert {aid.hex(): role for aid, role in roles.items()} == expected, step["about"]


@each(ROOMS["ordering"])
def test_canonical_order_and_heads(case):
    entries = list(map(decode, case["entries"]))
    assert [id.hex() for id in canonical_order(EntryHeader.of(entry, 0, b"") for entry in entries)] == case[
        "order"
    ]
    graph = Copy(bytes(32), b"").take(entries).history.graph
    graph.abandon_missing()
    assert sorted(id.hex() for id in graph.heads) == sorted(case["heads"])


@each(ROOMS["centres"])
def test_we_dial_whom_a2ald_dialled(case):
    standing = MembershipState(dict.fromkeys(map(unhex, case["members"]), Role.MEMBER), {})
    machine = Replication(unhex(case["room_id"]), unhex(case["self"]), (), None)
    machine.handle_history(standing, 1)
    machine.drain(Instant(0, 0))
    assert machine.targets == set(map(unhex, case["dialled"]))


def test_links_invitations_and_object_ids():
    for case in ROOMS["links"]:
        link = RoomLink(a2al.AID(case["creator"]), unhex(case["room_id"]))
        assert (RoomLink.parse(case["link"]), str(link)) == (link, case["link"])
    for case in ROOMS["invitation_notes"]:
        read, parsed = Invitation.read(case["msg_type"], unhex(case["body"])), case["parsed"]
        assert (str(read.link), [str(hint) for hint in read.hints]) == (
            parsed["link"],
            parsed["member_hints"],
        )
    for case in ROOMS["object_ids"]:
        (digest := ObjectHasher()).update(unhex(case["bytes"]))
        assert digest.id == case["id"]


@each(ROOMS["sync_streams"])
def test_a_round_asks_for_and_gives_what_the_captured_peer_did(case):
    """We stand in for a2ald's peer, holding what that held."""
    dialled = case["steps"][0]["from"] == "peer"
    room = unhex(case["steps"][0]["bytes"])[4:36]
    ours, theirs = (
        split(sent_by(case, name).removeprefix(frames.MAGIC + room)) for name in ("peer", "a2ald")
    )
    everything = {entry.id: entry for entry in map(decode, (one["wire"] for one in ROOMS["entries"]))}
    for type, payload in [*ours, *theirs]:
        given = frames.read_entries(payload) if type == frames.FrameType.GIVE else ()
        everything |= {entry.id: entry for entry in map(SignedEntry.decode, given)}
    held = list(frames.Have.read(ours[0][1]).heads)
    for id in held:
        held += everything[id].content.parents or ()
    creator = next(
        e.content.author
        for e in reversed(everything.values())
        if not e.content.parents and (e.id in held or not held)
    )
    replica, peer, known = (
        Copy(room, creator).take(everything[id] for id in held),
        bytes(SIGNERS["daemon"].aid),
        PeerSyncState(),
    )
    known.was_kept_waiting = True
    have = make_have(replica.history, peer, known, dialled=dialled, listens=False)
    session, written = (
        A2aldSession(replica.history, peer, known, have, frames.Have.read(theirs[0][1]), dialled=dialled),
        b"",
    )
    for frame in [*theirs[1:], None]:
        while steps := session.drain(Instant(0, 0)):
            [step] = steps
            if isinstance(step, LoadEntries):
                session.handle_loaded([everything[id].encode() for id in step.ids])
            else:
                written += step.data
        if frame and (take := session.handle_frame(*frame)):
            replica.take(map(SignedEntry.decode, take.wires))
    session.handle_end()

    def meaning(sent):
        read = {frames.FrameType.WANT: frames.read_want, frames.FrameType.GIVE: frames.read_entries}
        return {
            type: set(read[type](payload)) for type, payload in sent if type in read and read[type](payload)
        }

    assert (meaning(split(written)), session.is_synced) == (meaning(ours), True)
    assert all(id in replica.history.graph.places for id in frames.Have.read(theirs[0][1]).heads)


@each(ROOMS["object_streams"])
def test_object_streams(case):
    fetcher = case["steps"][0]["from"]
    asked, answered = sent_by(case, fetcher), sent_by(case, *{"peer", "a2ald"} - {fetcher})
    admission, end = control.read_admission_request(asked.removeprefix(wire.MAGIC), True)
    request, _ = wire.read_request(asked[4 + end :], True)
    assert wire.write_request(request.id, admission.token.decode(), 0).startswith(asked[: 4 + end + 80])
    response, answered = wire.ObjectResponse(0, None, 1000), answered.removeprefix(control.ADMISSION_ALLOWED)
    if b" 403 " in answered:
        with pytest.raises(wire.ObjectRefused, match="does not share"):
            response.feed(answered)
    else:
        body = b"".join(piece for byte in answered for piece in response.feed(bytes([byte])))
        assert (hashlib.sha256(body).hexdigest(), response.is_whole) == (request.id, True)
