import cbor2
import pytest

from a2al import AID, Listing, Profile
from a2al.core import Record, RecordType, Signer, decode_message
from a2al.core.dht import messages as m
from a2al.core.dht import payloads
from a2al.core.dht.records import RecordVerifier
from a2al.core.identity.delegation import DelegationVerifier
from tests.support.dht import Bench
from tests.vectors import DHT, each

A2ALD = Signer.from_seed(bytes.fromhex(DHT["a2ald_node"]["seed"]))

# We verify what was sent, where a2ald verifies its own re-encoding of it.
ANSWERED_ONLY_BY_US = {
    "features left out, signed as sent",
    "explicit zero record type, signed as sent",
    "explicit false subscribe, signed as sent",
    "unknown body key, signed as sent",
    "STORE with an empty delegation field, signed as sent",
}
ANSWERED_ONLY_BY_A2ALD = {
    "features left out, signed with 0",
    "explicit false subscribe, signed without it",
    "unknown body key, signed without it",
}
STORED_ONLY_BY_A2ALD = {
    "service under a key that is not its name",
    "note under a key that is not its recipient's",
    "note payload is not CBOR",
}


def in_hex(value):
    if isinstance(value, dict):
        return {str(key): in_hex(item) for key, item in value.items()}
    if isinstance(value, list):
        return [in_hex(item) for item in value]
    return value.hex() if isinstance(value, bytes) else value


@each(DHT["datagrams"])
def test_a2alds_datagrams_are_read_and_rebuilt_byte_for_byte(case):
    datagram = bytes.fromhex(case["datagram"])
    message = decode_message(datagram)
    assert (message.sender, message.transaction.hex()) == (A2ALD.aid, case["tx_id"])
    assert in_hex(message.body._to_fields()) == case["body"]
    assert m.encode_message(A2ALD.key, message.transaction, message.body) == datagram


@each(DHT["records"])
def test_a2alds_records_verify(case):
    record = Record.decode(bytes.fromhex(case["record"]))
    RecordVerifier(DelegationVerifier()).verify(bytes.fromhex(case["key"]), record, case["now"])
    assert record.encode().hex() == case["record"]
    assert record.signed_bytes().hex() == case["signed_bytes"]
    expected = (AID(case["aid"]), case["rec_type"], case["seq"], case["timestamp"], case["ttl"])
    assert (record.aid, record.type, record.seq, record.timestamp, record.ttl_s) == expected


def test_a2alds_payloads_are_read_and_written_alike():
    records = [Record.decode(bytes.fromhex(case["record"])) for case in DHT["records"]]
    endpoint, full, bare, profile = records[1], records[4], records[5], records[7]
    assert payloads.decode_location(endpoint.aid, endpoint.payload, 0).endpoints == ["quic://127.0.0.1:40985"]
    assert payloads.encode_location([("127.0.0.1", 40985)]) == endpoint.payload
    meta = {"url": "/t", "price": 2.0}
    listing = Listing(
        full.aid, "lang.translate", "Übersetzer", "German to English", ["de", "en"], ["mcp"], meta
    )
    assert payloads.decode_listing(full.aid, full.payload) == listing
    assert payloads.encode_listing(listing) == full.payload
    assert payloads.decode_listing(bare.aid, bare.payload) == Listing(bare.aid, "tool.github")
    card_hash = cbor2.loads(profile.payload)[6]
    ada = Profile(
        profile.aid, "Ada", "Translates", ["mcp"], ["lang.translate"], ["text"], card_hash, {"n": 1.0}
    )
    assert payloads.decode_profile(profile.aid, profile.payload) == ada
    assert payloads.encode_profile(ada) == profile.payload


@each(DHT["topic_keys"])
def test_capability_keys(case):
    assert payloads.capability_key(case["topic"]).hex() == case["key"]


@each(DHT["requests"])
def test_requests_are_answered_as_a2ald_answers_them_or_as_signed(case):
    datagram = bytes.fromhex(case["datagram"])
    source = ("198.51.100.1", 4121)
    if "NAT probe" in case["about"]:
        source = (decode_message(datagram).body.address[0], 1)
    answered = any(not m.is_request(message.body) for message, _ in Bench().feed(datagram, source))
    differs = case["about"] in ANSWERED_ONLY_BY_US | ANSWERED_ONLY_BY_A2ALD
    assert answered == (case["a2ald_answers"] != differs)


@each(DHT["stores"])
def test_records_are_stored_as_a2ald_stores_them_but_for_known_differences(case):
    bench, key = Bench(case["now"]), bytes.fromhex(case["key"])
    record = Record.decode(bytes.fromhex(case["record"]))
    expected = case["a2ald_stores"] and case["about"] not in STORED_ONLY_BY_A2ALD
    expected |= case["about"] == "timestamp 70 s ahead"  # we allow five minutes
    assert bench.ask(m.Store(key, record)) == (m.Stored(True) if expected else m.Stored(False, reason=2))
    assert bench.held(key) == [record] * expected


@each(DHT["sequences"])
def test_sequences_leave_what_a2ald_holds(case):
    bench, key = Bench(case["now"]), bytes.fromhex(case["key"])
    records = [Record.decode(bytes.fromhex(record)) for record in case["records"]]
    replies = [bench.ask(m.Store(key, record)) for record in records]
    held = case["held_indexes"]
    if case["about"].startswith("rotation covers one slot only"):
        held = [0]  # we refuse the superseded key in every slot
    assert [reply.already_had for reply in replies] == case["already_had"]
    assert set(bench.held(key)) == {records[index] for index in held}
    # a2ald always shows the same few. We show such an asker different ones each time.
    assert {r for _ in range(40) for r in bench.ask(m.FindValue(key)).records} == set(bench.held(key))


@pytest.mark.parametrize("case", DHT["notes"], ids=lambda case: case["about"])
def test_a2alds_notes_are_held_for_their_recipients(case):
    bench, key = Bench(case["now"]), bytes.fromhex(case["key"])
    record = Record.decode(bytes.fromhex(case["record"]))
    assert bench.ask(m.Store(key, record)).stored
    assert bench.held(key, int(RecordType.NOTE)) == [record]
