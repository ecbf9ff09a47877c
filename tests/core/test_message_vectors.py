"""The notes and envelopes that a2ald sent, we read."""

import cbor2
import pytest

import a2al
from a2al.core import Malformed, Record, Signer
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.identity.keys import SigningKey
from a2al.core.messages import envelopes, notes
from a2al.core.messages.letters import LetterKind
from tests.vectors import CHAT, DHT, each


def identity(vectors, name):
    keys = vectors["identities"][name]
    key = SigningKey.from_seed(bytes.fromhex(keys["operational_seed"]))
    return a2al.Identity(Signer(a2al.AID(keys["aid"]), key, bytes.fromhex(keys["delegation_proof"])))


@each(DHT["notes"])
def test_a2alds_notes_verify_and_open(case):
    record, recipient = Record.decode(bytes.fromhex(case["record"])), a2al.AID(case["recipient"])
    key, other = SigningKey.from_seed(bytes.fromhex(case["recipient_operational_seed"])), bytes(32)
    assert notes.verify(record, DelegationVerifier(), case["now"]).aid == a2al.AID(case["sender"])
    assert notes.decrypt(record, recipient, [key]).hex() == case["plaintext"]
    [letter] = notes.open_note(record, recipient, [SigningKey.from_seed(other), key]).batch.letters
    assert (letter.id, letter.type, letter.body.hex()) == (case["message_id"], case["msg_type"], case["body"])
    with pytest.raises(Malformed, match="no key of ours"):
        notes.open_note(record, recipient, [SigningKey.from_seed(other)])


@each(CHAT["by_note"])
def test_envelopes_that_came_as_notes(case):
    signer = identity(CHAT, {"ding": "offline_friend", "invite": "offline_invitee"}[case["name"]])._signer
    record = Record.decode(bytes.fromhex(case["record"]))
    assert notes.verify(record, DelegationVerifier(), record.timestamp).aid == identity(CHAT, "alice").aid
    plaintext = cbor2.loads(notes.decrypt(record, signer.aid, [signer.key]))
    assert plaintext == {1: 4, 2: bytes.fromhex(case["note_body"])}
    [letter] = notes.open_note(record, signer.aid, [signer.key]).batch.letters
    assert letter.kind is {"ding": LetterKind.DING, "invite": LetterKind.REQUEST}[case["name"]]


@each(CHAT["proof_of_work"])
def test_proof_of_work(case):
    parties = a2al.AID(case["sender"]), a2al.AID(case["recipient"])
    assert envelopes.work_hash(*parties, case["ts"], bytes.fromhex(case["nonce"])).hex() == case["sha256"]


@each(CHAT["from_a2ald"])
def test_an_envelope_is_read_however_it_is_split(case):
    data = bytes.fromhex(case["bytes"]).removeprefix(envelopes.MAGIC)
    assert all(envelopes.split_inner(data[:end], False) is None for end in range(len(data)))
    assert envelopes.split_inner(data + b"!", False) == (
        (case["kind"].encode(), case["body"].encode()),
        len(data),
    )
