"""The DHT machine facing requests and replies that other nodes control."""

import time

import cbor2
import pytest
from attrs import evolve
from hypothesis import given, settings
from hypothesis import strategies as st

from a2al import Identity, Listing, MasterKey
from a2al.core import Commit, Malformed, SearchEnded, Send, cbor, node_id
from a2al.core.dht import messages as m
from a2al.core.dht import payloads, record_store
from a2al.core.dht.records import RecordCategory, RecordVerifier
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.identity.hashes import sha256
from tests.support.dht import PUBLIC, Bench
from tests.support.limits import lower
from tests.vectors import DHT

ELSEWHERE = ("203.0.113.5", 4121)
KEY = payloads.capability_key("demo.x")


@pytest.fixture
def bench():
    return Bench()


def listing(bench, **options):
    signer = bench.signer()
    return bench.record(signer, 0x10, payloads.encode_listing(Listing(signer.aid, "demo.x")), **options)


def note(bench, sender, recipient, text):
    return bench.record(sender, 0x80, cbor2.dumps({1: bytes(recipient.aid), 2: bytes(sender.aid), 4: text}))


def test_a_contact_enters_or_moves_only_by_answering_at_its_address(bench):
    friend = bench.signer()
    bench.tell(m.Ping(friend.aid), ELSEWHERE, signer=friend)
    assert bench.dht.contacts == []
    bench.befriend(friend, PUBLIC)
    bench.tell(m.Ping(friend.aid), ELSEWHERE, signer=friend)  # as a replay would
    bench.wait(3)
    assert [contact.address for contact in bench.dht._table.closest(KEY, 9, failing_too=True)] == [PUBLIC]
    bench.befriend(friend, ELSEWHERE)
    assert bench.dht.contacts == [m.NodeContact(friend.aid, ELSEWHERE)]


@pytest.mark.parametrize("forgery", [None, "source", "signer", "record"])
def test_a_reply_counts_only_from_the_node_that_was_asked(bench, forgery):
    friend, record = bench.signer(), listing(bench)
    bench.befriend(friend, PUBLIC)
    bench.dht.search(KEY, 0x10, bench.now)
    [question] = [message for message, _ in bench.sent() if isinstance(message.body, m.FindValue)]
    offered = evolve(record, aid=friend.aid) if forgery == "record" else record
    bench.tell(
        m.Values((), PUBLIC, (offered,)),
        ELSEWHERE if forgery == "source" else PUBLIC,
        signer=bench.signer() if forgery == "signer" else friend,
        transaction=question.transaction,
        features=m.Features.PAGING,
    )
    bench.wait(3)
    [ended] = [output for output in bench.others if isinstance(output, SearchEnded)]
    assert [sighting.verified.record for sighting in ended.sightings] == ([] if forgery else [record])


@pytest.mark.parametrize(("informant", "follows_private"), [(PUBLIC, False), (("10.0.0.9", 1), True)])
def test_a_public_peer_cannot_send_us_inwards(informant, follows_private):
    for host in [
        "127.0.0.1",
        "10.1.1.1",
        "100.64.0.1",
        "fd00::1",
        "::1",
        "169.254.1.1",
        "224.0.0.1",
        "0.0.0.0",
    ]:
        bench = Bench()
        friend = bench.signer()
        [question] = [message for message, _ in bench.befriend(friend, informant)]
        contacts = tuple(m.NodeContact(bench.signer().aid, address) for address in [(host, 9), ELSEWHERE])
        sends = bench.tell(
            m.Nodes(contacts, PUBLIC), informant, signer=friend, transaction=question.transaction
        )
        followed = follows_private and not host.startswith(("169.", "224.", "0."))
        assert {address for _, address in sends} == {ELSEWHERE} | ({(host, 9)} if followed else set())


def test_a_store_is_acknowledged_only_through_its_commit(bench):
    bench.dht.handle_datagram(
        m.encode_message(bench.asker.key, bytes(20), m.Store(KEY, listing(bench))), PUBLIC, bench.now
    )
    outputs = bench.dht.drain(bench.now)
    assert [o.reply.body for o in outputs if isinstance(o, Commit) and o.held] == [m.Stored(True)]
    assert not any(isinstance(o, Send) and isinstance(o.body, m.Stored) for o in outputs)


@pytest.mark.limit("Under one key")
def test_one_address_cannot_push_out_the_listings_of_others(bench, monkeypatch):
    lower(monkeypatch, record_store, "LISTINGS_MAX", 1024, 64)
    monkeypatch.setitem(record_store.PER_KEY_MAX, RecordCategory.SERVICE, 64)
    honest = [listing(bench, age_s=100) for _ in range(5)]
    for number, record in enumerate(honest):
        assert bench.ask(m.Store(KEY, record), (f"203.0.113.{number + 1}", 1)).stored
    for _ in range(100):
        bench.ask(m.Store(KEY, listing(bench)))
    held = bench.held(KEY)
    assert len(held) == 64
    assert set(honest) < set(held)


@pytest.mark.limit("Records held")
def test_one_address_cannot_fill_the_whole_store(bench, monkeypatch):
    monkeypatch.setattr(record_store, "RECORDS_MAX", 20)
    assert bench.ask(m.Store(KEY, honest := listing(bench)), ELSEWHERE).stored
    for signer in (bench.signer() for _ in range(40)):
        bench.ask(m.Store(node_id(signer.aid), bench.record(signer, 3, b"x")))
    assert bench.dht.records_held == 20
    assert bench.held(KEY) == [honest]


@pytest.mark.limit("Record held", "Datagram")
def test_the_largest_record_is_returned_over_ipv6_and_a_larger_one_is_refused(bench):
    signer, ipv6 = bench.signer(), ("2001:db8::1", 4121)
    key, spare = node_id(signer.aid), 1029 - len(bench.record(signer, 3, bytes(300)).encode())
    assert not bench.ask(m.Store(key, bench.record(signer, 3, bytes(301 + spare)))).stored
    for type in (3, 4):
        assert bench.ask(m.Store(key, bench.record(signer, type, bytes(300 + spare)))).stored
    page = bench.ask(m.FindValue(key), ipv6, features=m.Features.PAGING)
    assert (len(page.records), bool(page.cursor), page.seen_as) == (1, True, ipv6)


@pytest.mark.limit("Record held")
def test_records_go_when_they_expire_or_after_eight_days(bench):
    brief, lasting = listing(bench, ttl_s=100), listing(bench, ttl_s=2**32 - 1)
    for record in (brief, lasting):
        bench.ask(m.Store(KEY, record))
    bench.wait(101, wall=101)
    assert bench.held(KEY) == [lasting]
    for _ in range(30):
        bench.wait(24_000, wall=24_000)
    assert bench.dht.records_held == 0


@pytest.mark.limit("Subscriptions")
def test_a_subscriber_is_pushed_the_next_record_and_may_renew(bench):
    sender, recipient = bench.signer(), bench.signer()
    key = node_id(recipient.aid)

    def pushes(text):
        sends = bench.tell(m.Store(key, note(bench, sender, recipient, text)))
        return [
            message for message, address in sends if isinstance(message.body, m.Push) and address == ELSEWHERE
        ]

    bench.ask(m.FindValue(key, 0x80, subscribe=True), ELSEWHERE)
    [push] = pushes(b"1")
    assert push.body == m.Push(key, note(bench, sender, recipient, b"1"))
    bench.tell(m.Pushed(key, bytes(32), renew=True), ELSEWHERE, transaction=push.transaction)
    assert len(pushes(b"2")) == 1
    assert pushes(b"3") == []
    bench.ask(m.FindValue(key, 0x80, subscribe=True), ELSEWHERE)
    bench.wait(61)
    assert pushes(b"4") == []


def test_an_owner_is_told_of_its_waiting_notes(bench):
    sender, recipient = bench.signer(), bench.signer()
    key, waiting = node_id(recipient.aid), note(bench, sender, recipient, b"hello")
    assert bench.ask(m.Push(key, waiting)) == m.Pushed(key, sha256(waiting.payload))
    reply = bench.ask(m.Store(key, bench.record(recipient, 1, payloads.encode_location([PUBLIC]))))
    assert reply.hints == (m.Hint(0x80, 1, (sha256(waiting.payload),)),)


def test_a_note_in_anothers_name_is_refused_however_it_comes(bench):
    forger, victim, recipient = bench.signer(), bench.signer(), bench.signer()
    key = node_id(recipient.aid)
    inside = bench.record(forger, 0x80, note(bench, victim, recipient, b"x").payload)
    outside = note(bench, evolve(forger, aid=victim.aid), recipient, b"x")
    for record in (inside, outside):
        assert bench.ask(m.Push(key, record)) is None
        assert not bench.ask(m.Store(key, record)).stored
    assert bench.held(key) == []


def test_anothers_proof_does_not_raise_a_records_rank():
    borrowed = Identity.generate()
    bench = Bench(borrowed.issued_at)
    signer = bench.signer()
    key, old, new = node_id(signer.aid), *(bench.record(signer, 3, b"x", seq=seq) for seq in (1, 2))
    bench.ask(m.Store(key, new))
    bench.ask(m.Store(key, evolve(old, proof=borrowed._signer.proof)))
    assert bench.held(key) == [new]


@pytest.mark.limit("NAT probes echoed")
def test_a_probe_is_echoed_only_to_its_own_public_ip_and_three_times(bench):
    def echoes(address, source=PUBLIC):
        sends = bench.tell(m.Probe(bytes(8), address), source)
        return [to for message, to in sends if message.body == m.Echo(bytes(8))]

    assert echoes(ELSEWHERE) == echoes(("10.0.0.1", 5), ("10.0.0.1", 5)) == []
    assert [echoes((PUBLIC[0], 7)) for _ in range(4)] == [[(PUBLIC[0], 7)]] * 3 + [[]]


@pytest.mark.limit("Requests", "Replies to an unproven address")
def test_replies_to_an_unproven_address_are_rationed(bench):
    def replies(source):
        return sum(isinstance(message.body, m.Nodes) for message, _ in bench.tell(m.FindNode(KEY), source))

    assert sum(replies((PUBLIC[0], port)) for port in range(1, 400)) == 200
    assert replies(ELSEWHERE) == 1


def test_our_published_address_follows_the_majority(bench):
    def vote(number, seen_as):
        address, friend = (f"203.0.113.{number}", 1), bench.signer()
        bench.dht.ping([address], bench.now)
        [ping] = [message for message, to in bench.sent() if to == address]
        bench.tell(m.Pong(friend.aid, seen_as), address, signer=friend, transaction=ping.transaction)
        return bench.dht.endpoints

    bench.dht.handle_local_addresses([("192.168.1.2", 4121)], bench.now)
    assert bench.dht.endpoints == [("192.168.1.2", 4121)]
    assert vote(1, PUBLIC) == vote(2, ("127.0.0.1", 1)) == vote(3, ("192.0.2.1", 1)) == [PUBLIC]
    assert vote(4, ("192.0.2.1", 1)) == [("192.0.2.1", 1)]


@pytest.mark.parametrize(
    "data", ["0102", "a201010102", "c24101", "81" * 50 + "01", "9f01ff", "a1f501", "5b" + "ff" * 8]
)
def test_odd_cbor_is_refused(data):
    with pytest.raises(Malformed):
        cbor.Fields.decode(bytes.fromhex(data))


ANY_CBOR = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-1, 2**64 - 1)
    | st.floats()
    | st.binary(max_size=33)
    | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.integers(0, 9), inner, max_size=3),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(st.sampled_from(DHT["datagrams"]), st.integers(1, 4), st.integers(0, 9), ANY_CBOR)
def test_a_signed_message_with_any_field_changed_does_no_harm(case, outer, inner, value):
    bench, envelope = Bench(1798219556), cbor2.loads(bytes.fromhex(case["datagram"]))
    body = envelope[2]
    nested = body.get(outer)
    nested = nested[0] if isinstance(nested, list) and nested else nested
    (nested if isinstance(nested, dict) and inner else body)[inner if isinstance(nested, dict) else outer] = (
        value
    )
    signature = bench.asker.key.sign(b"a2al-msg\0" + cbor.encode(envelope[1]) + cbor.encode(body))
    bench.feed(cbor.encode({**envelope, 3: bench.asker.key.public, 4: signature}))
    assert bench.ask(m.Ping(bench.asker.aid)) == m.Pong(bench.node.aid, PUBLIC)


@pytest.mark.parametrize("seen_as", [lambda n: (PUBLIC[0], 1000 + n), lambda n: (f"192.0.2.{1 + n % 2}", 1)])
def test_peers_that_disagree_on_our_address_do_not_keep_us_publishing(bench, seen_as):
    friends = {(f"203.0.113.{number}", 1): bench.signer() for number in range(1, 21)}
    bench.dht.host(bench.node, bench.now)
    bench.dht.ping(friends, bench.now)
    waiting, stored = bench.sent(), []
    while waiting:
        message, address = waiting.pop(bench.random.randrange(len(waiting)))
        friend, view = friends[address], seen_as(list(friends).index(address))
        replies = {m.Ping: m.Pong(friend.aid, view), m.FindNode: m.Nodes((), view), m.Store: m.Stored(True)}
        stored += [message.body.record] if isinstance(message.body, m.Store) else []
        waiting += bench.tell(
            replies[type(message.body)], address, signer=friend, transaction=message.transaction
        )
        assert len(set(stored)) <= 2
    assert stored.count(max(stored, key=lambda record: record.seq)) >= 8


def test_an_address_that_nobody_confirms_is_dropped_after_ten_minutes(bench):
    bench.befriend(bench.signer(), ELSEWHERE)
    bench.dht.handle_local_addresses([("192.168.1.2", 4121)], bench.now)
    for _ in range(29):
        bench.wait(20)
    assert bench.dht.endpoints == [("198.51.100.9", 9)]
    bench.wait(20)
    assert bench.dht.endpoints == []


@pytest.mark.limit("Wallet proofs not seen before")
def test_new_wallet_proofs_are_rationed():
    signer = MasterKey.generate(kind="ethereum").delegate()._signer
    bench = Bench(int(time.time()))
    record = bench.record(signer, 3, b"x")
    forged = m.Store(
        node_id(signer.aid), evolve(record, proof=signer.proof.replace(b"Authorize", b"authorize"))
    )
    reasons = [reply.body.reason for _ in range(120) for reply, _ in bench.tell(forged)[:1]]
    assert reasons == [m.INVALID_RECORD] * 100 + [m.REFUSED_BY_POLICY] * 20
    assert bench.ask(m.Store(forged.key, record), ELSEWHERE).stored


@pytest.mark.limit("Wallet proofs not seen before")
def test_so_are_those_in_one_holders_answers():
    def outcome(holder):
        with pytest.raises(Malformed) as refusal:
            verifier.verify_reply(node_id(signer.aid), forged, holder, bench.now)
        return "no time" in str(refusal.value)

    signer, verifier = (
        MasterKey.generate(kind="ethereum").delegate()._signer,
        RecordVerifier(DelegationVerifier()),
    )
    record = (bench := Bench(int(time.time()))).record(signer, 3, b"x")
    forged = evolve(record, proof=signer.proof.replace(b"Authorize", b"authorize"))
    assert [outcome(PUBLIC) for _ in range(1025)] == [False] * 1024 + [True]
    assert not outcome(ELSEWHERE)


def test_a_change_of_address_is_published_at_once(bench):
    def published(sends, seen_as):
        replies = {
            m.Ping: m.Pong(friend.aid, seen_as),
            m.FindNode: m.Nodes((), seen_as),
            m.Store: m.Stored(True),
        }
        for message, _ in sends:  # which grows as we answer
            sends += bench.tell(
                replies[type(message.body)], ELSEWHERE, signer=friend, transaction=message.transaction
            )
        [record] = [message.body.record for message, _ in sends if isinstance(message.body, m.Store)]
        return payloads.decode_location(record.aid, record.payload, 0).endpoints

    friend = bench.signer()
    bench.dht.host(bench.node, bench.now)
    assert published(bench.befriend(friend, ELSEWHERE), ("198.51.100.9", 9)) == ["quic://198.51.100.9:9"]
    assert published(bench.wait(20), ("192.0.2.8", 8)) == ["quic://192.0.2.8:8"]


@pytest.mark.parametrize("found", [True, False])
def test_backup_nodes_are_asked_only_when_a_search_finds_nothing(bench, found):
    friend = bench.signer()
    bench.befriend(friend, PUBLIC)
    bench.dht.handle_seeds([PUBLIC], [ELSEWHERE], bench.now)
    bench.dht.search(KEY, 0x10, bench.now)
    [(question, address)] = [send for send in bench.sent() if isinstance(send[0].body, m.FindValue)]
    reply = m.Values((), PUBLIC, (listing(bench),) * found)
    sends = bench.tell(reply, signer=friend, transaction=question.transaction, features=m.Features.PAGING)
    assert (address, [to for _, to in sends]) == (PUBLIC, [ELSEWHERE] * (not found))


@pytest.mark.parametrize("answers_another", [True, False])
def test_a_contact_that_drops_a_request_is_kept_if_it_answers_a_later_one(answers_another):
    bench, address = Bench(), ("198.51.100.20", 4121)
    bench.befriend(peer := bench.signer(), address)
    bench.dht.search(bytes(32), 1, bench.now)
    bench.wait(0.1)
    bench.dht.search(key := bytes([1]) * 32, 1, bench.now)
    [later] = [message for message, _ in bench.sent() if message.body.key == key]
    if answers_another:
        bench.tell(m.Values((), ("198.51.100.9", 9)), address, signer=peer, transaction=later.transaction)
    bench.wait(6)
    assert len(bench.dht.contacts) == answers_another
