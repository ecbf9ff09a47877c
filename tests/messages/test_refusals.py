"""What a dishonest or careless sender cannot do. The sender here is aioquic, which says what it is told."""

import json
import time

import cbor2
import pytest
from attrs import evolve

import a2al
from a2al.core import Malformed, Record, RecordType
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.messages import envelopes, intake, letters, mailbox, notes
from a2al.core.messages.letters import Batch, Letter, LetterKind, LetterReceipt, LetterVerdict
from tests.support.agents import local_node
from tests.support.aioquic_peer import Aioquic, credentials_of
from tests.support.messages import clock_at, collect, contact_state

pytestmark = pytest.mark.anyio
TAKEN, PENDING, DENIED, LATER = (bytes([code, 0, 0]) for code in (1, 2, 3, 5))


class Eve:
    def __init__(self, node, bob):
        self.identity, self.node, self.bob = a2al.Identity.generate(), node, bob
        self.aid = self.identity.aid

    async def say(self, data, target=None):
        with Aioquic(*credentials_of(self.identity)) as peer:
            await peer.greet(self.node.address, target or self.bob.aid)
            stream = peer.send(data, fin=True)
            await peer.until(lambda: stream in peer.ended or stream in peer.resets)
            return peer.received[stream]

    async def envelope(self, kind, body=b"{}"):
        return await self.say(b"a2en" + bytes([len(kind)]) + kind + len(body).to_bytes(4) + body)

    async def ask(self, **options):
        request = envelopes.ContactRequest(**options).encode_with_work(
            self.aid, self.bob.aid, int(time.time())
        )
        return await self.envelope(b"chat.invite", request)

    async def letters(self, *batch, receipts=()):
        answer = await self.say(letters.MAGIC + letters.frame(Batch(batch, receipts).fields()))
        return [LetterVerdict(receipt[2]) for receipt in cbor2.loads(answer).get(2, [])]

    def sealer(self, signer=None, wall=None):
        bob = self.bob.identity._signer
        grant = DelegationVerifier().verify(bob.aid, bob.key.public, bob.proof, time.time())
        return notes.Sealer(signer or self.identity._signer, grant, wall or time.time())

    def note(self, body, signer=None, wall=None):
        sealer = self.sealer(signer, wall)
        payload = sealer.seal_plain(letter(LetterKind.NOTE, body), body.ljust(32))
        return sealer.sign(RecordType.NOTE, payload, sealer.wall + 3600)


def letter(kind, body=b"", seq=1):
    return Letter("", kind, seq, int(time.time() * 1000), body, 3, salt=bytes(8))


@pytest.fixture
async def eve():
    async with local_node() as node:
        yield Eve(node, await node.agent("bob"))
        await node.remove_agent("bob")  # or the node would linger over what it has to say to Eve


async def test_a_forged_note_is_not_acknowledged_or_kept(eve):
    victim = a2al.Identity.generate()._signer
    own, honest = eve.identity._signer, eve.note(b"truly from the victim", victim)
    for record in [
        eve.note(b"with the victim's proof", evolve(victim, key=own.key)),
        eve.note(b"with Eve's proof", evolve(own, aid=victim.aid)),
        Record.sign(own, int(honest.type), honest.payload, seq=1, timestamp=honest.timestamp, ttl_s=60),
        evolve(eve.note(b"badly signed"), signature=bytes(64)),
        eve.note(b"expired", wall=time.time() - 7200),
        honest,  # on a stream, only a note's own sender may bring it
    ]:
        assert await eve.say(notes.write_direct(record)) == b""
    assert await eve.say(notes.write_direct(eve.note(b"Eve's own"))) == notes.TAKEN
    assert [(one.sender, one.text) for one in await eve.bob.inbox.list()] == [(eve.aid, "Eve's own")]


async def test_a_forged_parcel_in_a_mailbox_is_dropped_and_hides_nothing_behind_it(eve):
    def parcel(body, signer=None):
        sealer = eve.sealer(signer)
        payload = sealer.seal_batch(Batch((letter(LetterKind.NOTE, body, seq=len(body)),)), body)
        return sealer.sign(RecordType.PARCEL, payload, sealer.wall + 60).encode()

    victim, own = a2al.Identity.generate()._signer, eve.identity._signer
    datas = [parcel(b"forged", evolve(victim, key=own.key)), b"junk", parcel(b"Eve's own")]
    parcels = tuple(mailbox.Parcel(bytes([number]) * 16, 60, data) for number, data in enumerate(datas))
    deposit = mailbox.MAGIC + letters.frame(mailbox.DepositRequest(eve.bob.aid, parcels).fields())
    assert len(cbor2.loads(await eve.say(deposit, (await eve.node.status()).aid))[1]) == 3
    assert [(one.sender, one.text) for one in await collect(eve.bob, 1)] == [(eve.aid, "Eve's own")]
    assert await eve.bob.inbox.list() == []


async def test_no_parcel_passes_one_that_was_refused_for_its_replaced_key(eve):
    def parcel(number, identity, wall):
        sealer, body = eve.sealer(identity._signer, wall), b"%d" % number
        payload = sealer.seal_batch(Batch((letter(LetterKind.NOTE, body, seq=number),)), body)
        return sealer.sign(RecordType.PARCEL, payload, now + 600).encode()

    master, now = a2al.MasterKey.generate(), time.time()
    with clock_at(now - 100):
        old = master.delegate()
    new = master.delegate(replacing=old)
    datas = [
        parcel(1, new, now),
        parcel(2, old, now + 60),  # by a fast clock, which is then put right
        parcel(3, old, now - 10),
        parcel(2, new, now),
        parcel(3, new, now),
    ]
    parcels = tuple(mailbox.Parcel(bytes([number]) * 16, 60, data) for number, data in enumerate(datas))
    deposit = mailbox.MAGIC + letters.frame(mailbox.DepositRequest(eve.bob.aid, parcels).fields())
    await eve.say(deposit, (await eve.node.status()).aid)
    assert [one.text for one in await collect(eve.bob, 3)] == ["1", "2", "3"]


async def test_a_parcel_from_the_future_cannot_bring_in_a_proof_from_the_future(eve):
    with clock_at(later := time.time() + 10**6):
        sealer = eve.sealer(a2al.Identity.generate()._signer, later)
    with pytest.raises(Malformed, match="ahead"):
        notes.verify(sealer.sign(RecordType.PARCEL, b"", later + 60), DelegationVerifier(), time.time())


async def test_a_stranger_cannot_chat_or_accept_its_own_request(eve):
    message = json.dumps({"seq": 1, "body": "hi"}).encode()
    assert await eve.envelope(b"chat.msg", message) == DENIED
    assert await eve.ask() == PENDING
    assert await eve.envelope(b"chat.accept") == TAKEN
    assert await eve.letters(letter(LetterKind.ACCEPT), letter(LetterKind.CHAT, b"hi", 2)) == [
        LetterVerdict.TAKEN,
        LetterVerdict.DENIED,
    ]
    assert await eve.envelope(b"chat.msg", message) == DENIED
    assert (await contact_state(eve.bob, eve.aid), await eve.bob.inbox.list()) == ("in_pending", [])


async def test_a_request_needs_work_and_a_guessed_token_admits_nobody(eve):
    lazy = json.dumps({"ts": 1, "nonce": "", "bits": 8}).encode()
    assert await eve.letters(letter(LetterKind.REQUEST, lazy)) == [LetterVerdict.NEEDS_WORK]
    await eve.bob.contacts.invite()
    assert await eve.ask(token=bytes(15)) == DENIED
    assert await eve.bob.contacts.list() == []


async def test_nobody_acknowledges_a_message_but_its_recipient(eve):
    delivery = await eve.bob.notes.send(a2al.Identity.generate().aid, "not for Eve")
    assert await eve.letters(receipts=(LetterReceipt(delivery.id, LetterVerdict.TAKEN),)) == []
    assert await delivery.status() == "queued"


@pytest.mark.limit("Inbox, of messages not done, each counted with 256 bytes more")
async def test_a_full_inbox_gives_a2ald_no_acknowledgement(eve, monkeypatch):
    monkeypatch.setattr(intake, "SENDER_BYTES_MAX", intake.charge(b"one"))
    await eve.ask()
    await eve.bob.contacts.accept(eve.aid)
    assert await eve.say(notes.write_direct(eve.note(b"one"))) == notes.TAKEN
    assert await eve.say(second := notes.write_direct(eve.note(b"two"))) == b""
    assert await eve.envelope(b"chat.msg", b'{"seq": 1}') == LATER
    await collect(eve.bob, 1)
    assert await eve.say(second) == notes.TAKEN


@pytest.mark.limit("Note; chat message", "Batch on a stream")
async def test_malformed_and_oversized_frames_cost_only_their_stream(eve):
    note = letter(LetterKind.NOTE).fields()
    for data in [
        b"\xff\xff\xff\xff",
        b"\0\0\0\5abc",
        letters.frame({1: "text"}),
        letters.frame({1: [note | {1: 99}]}),
        letters.frame({1: [note | {5: bytes(65_537)}]}),
        letters.frame({1: [note | {4: 2**64 - 1}]}),
        letters.frame({1: [note] * 257}),
    ]:
        assert await eve.say(letters.MAGIC + data) == b""
    assert await eve.envelope(b"chat.invite", b"[" * 10_000) == bytes([4, 0, 1, 8])
    assert await eve.say(b"a2en\x08chat.msg\xff\xff\xff\xff") == DENIED
    assert await eve.bob.inbox.list() == []
    assert await eve.letters(letter(LetterKind.NOTE, b"fine", seq=2**64 - 1)) == [LetterVerdict.TAKEN]
