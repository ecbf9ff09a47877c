"""The DHT's limits, shown on one machine whose peers and their addresses are made up."""

from collections import Counter
from itertools import count

import cbor2
import pytest

from a2al import Identity, InvalidIdentity
from a2al._net.seeds import Seeds
from a2al.core import Commit, Malformed, SearchEnded, Send, cbor, node_id
from a2al.core.dht import messages as m
from a2al.core.dht import payloads, record_store, responder, search
from a2al.core.dht.routing import RoutingTable
from a2al.core.identity import delegation
from a2al.core.identity.delegation import Delegation, read_proof
from tests.core.test_dht_record_store import ELSEWHERE, KEY, listing, note
from tests.support.dht import PUBLIC, Bench
from tests.support.limits import lower

limit = pytest.mark.limit
UNPROVEN = "Replies to an unproven address"


@pytest.fixture
def bench():
    return Bench()


def place(number):
    """An address in an origin of its own."""
    return f"198.18.{number // 250}.{number % 250 + 1}", 4121


def outputs(bench):
    """What the machine wants sent. Unlike `Bench.sent`, it spends no time on checking signatures."""
    drained = [one.reply if isinstance(one, Commit) else one for one in bench.dht.drain(bench.now)]
    bench.others += [one for one in drained if not isinstance(one, Send)]
    return [one for one in drained if isinstance(one, Send)]


def request(bench, body, signer=None, features=0):
    return m.encode_message((signer or bench.asker).key, bench.random.randbytes(20), body, features)


def replies(bench, datagrams, source):
    for datagram in datagrams:
        bench.dht.handle_datagram(datagram, source, bench.now)
    return sum(not m.is_request(send.body) for send in outputs(bench))


def pings(bench, signer, number, features=0):
    return [request(bench, m.Ping(signer.aid), signer, features) for _ in range(number)]


def become_client(bench, signer, address):
    sends = bench.feed(*pings(bench, signer, 1, m.Features.CLIENT_MODE), address)
    [ping] = [message for message, _ in sends if isinstance(message.body, m.Ping)]
    options = {"signer": signer, "transaction": ping.transaction, "features": m.Features.CLIENT_MODE}
    bench.tell(m.Pong(signer.aid, PUBLIC), address, **options)


def converse(bench, answer, *, delay_s=0.0):
    """Search for `KEY`, with `answer` giving each question's signer and reply. Return the questions."""
    bench.dht.search(KEY, 0x10, bench.now)
    questions, waiting = [], outputs(bench)
    while waiting and not any(isinstance(output, SearchEnded) for output in bench.others):
        if isinstance((send := waiting.pop(0)).body, m.FindValue):
            questions.append(send)
            signer, reply = answer(send)
            transaction = cbor2.loads(send.datagram)[1][4]
            bench.now = bench.now._replace(mono=bench.now.mono + delay_s)
            datagram = m.encode_message(signer.key, transaction, reply, m.Features.PAGING)
            bench.dht.handle_datagram(datagram, send.address, bench.now)
            waiting += outputs(bench)
    [bench.ended] = [output for output in bench.others if isinstance(output, SearchEnded)]
    return questions


@limit("Datagram")
@pytest.mark.parametrize("size", [2048, 2049])
def test_a_larger_datagram_is_not_read(bench, size):
    spare = size - len(request(bench, m.Ping(bench.asker.aid, bytes(300))))
    padded = request(bench, m.Ping(bench.asker.aid, bytes(300 + spare)))
    assert (len(padded), replies(bench, [padded], PUBLIC)) == (size, size == 2048)


@limit("Datagram")
def test_deeper_cbor_is_not_read():
    assert cbor.decode(b"\x81" * 12 + b"\x01")
    with pytest.raises(Malformed):
        cbor.decode(b"\x81" * 13 + b"\x01")


@limit("Datagram")
def test_a_reply_names_only_the_contacts_that_fit(bench):
    for number in range(20):
        bench.befriend(bench.signer(), (f"2001:db8:{number + 1}::1", 4121))
    bench.dht.handle_datagram(request(bench, m.FindNode(KEY)), PUBLIC, bench.now)
    [reply] = [send for send in outputs(bench) if isinstance(send.body, m.Nodes)]
    assert 1100 < len(reply.datagram) <= 1200


@limit("Requests")
def test_a_strangers_requests_are_rationed_by_the_second(bench):
    datagrams = pings(bench, bench.asker, 210)
    assert replies(bench, datagrams, PUBLIC) == 200
    bench.wait(1)
    assert replies(bench, datagrams[:60], PUBLIC) == 50


@limit("Requests")
def test_a_contacts_requests_are_rationed_too(bench):
    bench.befriend(friend := bench.signer(), PUBLIC)
    for _ in range(3990):  # as that many requests would, without the signatures
        bench.dht.responder._proven_limiter.try_acquire(PUBLIC[0], 0)
    assert replies(bench, pings(bench, friend, 20), PUBLIC) == 10
    bench.wait(1 / 16)
    assert replies(bench, pings(bench, friend, 130), PUBLIC) == 2000 / 16


@limit("Requests")
def test_only_the_latest_client_nodes_have_a_contacts_ration(monkeypatch):
    assert responder.CLIENT_NODES_MAX == 4096
    monkeypatch.setattr(responder, "CLIENT_NODES_MAX", 2)
    bench = Bench()
    clients = [(bench.signer(), place(number)) for number in range(3)]
    for client in clients:
        become_client(bench, *client)
    bench.wait(1)
    served = [replies(bench, pings(bench, one, 210, m.Features.CLIENT_MODE), at) for one, at in clients[:2]]
    assert served == [200, 210]


@limit("Records held")
def test_the_origin_with_the_most_records_loses_one(bench, monkeypatch):
    assert record_store.RECORDS_MAX == 20_000
    monkeypatch.setattr(record_store, "RECORDS_MAX", 3)
    records = [listing(bench) for _ in range(4)]
    for record, origin in zip(records, [0, 1, 1, 2], strict=True):
        assert bench.ask(m.Store(KEY, record), place(origin)).stored
    assert set(bench.held(KEY)) == set(records) - {records[1]}


@limit("Under one key")
def test_an_aid_has_eight_records_and_its_endpoint_stays(bench):
    key = node_id((owner := bench.signer()).aid)
    bench.ask(m.Store(key, bench.record(owner, 1, payloads.encode_location([PUBLIC]))))
    for type in range(3, 13):
        bench.ask(m.Store(key, bench.record(owner, type, b"x")))
    assert sorted(record.type for record in bench.held(key)) == [1, *range(6, 13)]


@limit("Under one key")
def test_notes_are_shared_out_by_signing_key_and_by_origin(bench):
    recipient, talker = bench.signer(), bench.signer()
    key = node_id(recipient.aid)
    for number in range(6):
        bench.ask(m.Store(key, note(bench, talker, recipient, bytes([number]))), ELSEWHERE)
    assert len(first := bench.held(key)) == 4
    for _ in range(55):
        bench.ask(m.Store(key, note(bench, bench.signer(), recipient, b"x")))
    assert len(held := bench.held(key)) == 50 and set(first) < set(held)


@limit("Routing table")
@pytest.mark.parametrize(
    ("address", "seats"),
    [(place, 16), (lambda n: (PUBLIC[0], n + 1), 4), (lambda n: (f"2001:db8::{n + 1}", 1), 4)],
    ids=["many origins", "one IP", "one /64"],
)
def test_a_buckets_seats(bench, address, seats):
    table = RoutingTable(0)
    for number in range(80):
        if (contact := m.NodeContact(bench.signer().aid, address(number))).position >> 255:
            table.handle_answer(contact, 0)
    assert len(table.live()) == seats


@limit("Lookup")
def test_a_lookup_that_is_always_told_of_a_closer_node_ends(bench):
    def answer(question):
        signer = signers[number := numbers[question.address]]
        closer = m.NodeContact(signers[number + 1].aid, place(number + 1))
        return signer, m.Values((closer,), PUBLIC)

    signers = [bench.signer() for _ in range(140)]
    signers.sort(key=lambda signer: -(int.from_bytes(node_id(signer.aid)) ^ int.from_bytes(KEY)))
    numbers = {place(number): number for number in range(140)}
    bench.befriend(signers[0], place(0))
    assert len(converse(bench, answer)) == 128


@limit("Lookup")
def test_a_silent_node_is_waited_for_two_seconds(bench):
    bench.befriend(bench.signer(), PUBLIC)
    bench.dht.search(KEY, 0x10, bench.now)
    while not any(isinstance(output, SearchEnded) for output in bench.others):
        bench.wait(bench.dht.deadline - bench.now.mono)
    assert bench.now.mono == pytest.approx(2)


@limit("Search")
@pytest.mark.parametrize(("delay_s", "pages"), [(0, 100), (0.25, 20 / 0.25 - 1)])
def test_a_holder_with_endless_pages_is_left(bench, monkeypatch, delay_s, pages):
    def answer(_):
        return friend, m.Values((), PUBLIC, (record,), cursor=b"\x80" + next(cursors).to_bytes(5))

    lower(monkeypatch, search, "PAGES_MAX", 2048, 100)
    friend, record, cursors = bench.signer(), listing(bench), count()
    bench.befriend(friend, PUBLIC)
    assert len(converse(bench, answer, delay_s=delay_s)[1:]) == pages


@limit("Search")
def test_a_holder_with_endless_new_listings_is_left_later(bench):
    def answer(_):
        return friend, m.Values((), PUBLIC, (listing(bench),), cursor=b"\x80" + next(cursors).to_bytes(5))

    friend, cursors = bench.signer(), count()
    bench.befriend(friend, PUBLIC)
    assert len(converse(bench, answer, delay_s=1.5)) == 120 / 1.5


@limit("Search")
def test_a_search_keeps_only_so_many_records(bench, monkeypatch):
    assert search.RECORDS_MAX == 2048
    monkeypatch.setattr(search, "RECORDS_MAX", 3)
    bench.befriend(friend := bench.signer(), PUBLIC)
    converse(bench, lambda _: (friend, m.Values((), PUBLIC, tuple(listing(bench) for _ in range(4)))))
    assert len(bench.ended.sightings) == 3


def pushed_to(bench, key, record):
    return [to for message, to in bench.tell(m.Store(key, record)) if isinstance(message.body, m.Push)]


@limit("Subscriptions")
@pytest.mark.parametrize(("after_s", "pushed"), [(59, range(2, 10)), (60, [])])
def test_the_last_eight_subscribers_are_pushed_to_for_a_minute(bench, after_s, pushed):
    for number in range(10):
        bench.tell(m.FindValue(KEY, subscribe=True), place(number))
    bench.wait(after_s)
    assert pushed_to(bench, KEY, listing(bench)) == list(map(place, pushed))


@limit("Subscriptions")
def test_the_oldest_subscribed_key_is_forgotten(monkeypatch):
    assert responder.SUBSCRIBED_KEYS_MAX == 1024
    monkeypatch.setattr(responder, "SUBSCRIBED_KEYS_MAX", 2)
    bench = Bench()
    owners = [bench.signer() for _ in range(3)]
    for owner in owners:
        bench.tell(m.FindValue(node_id(owner.aid), subscribe=True), ELSEWHERE)
    pushes = [pushed_to(bench, node_id(owner.aid), bench.record(owner, 3, b"x")) for owner in owners]
    assert pushes == [[], [ELSEWHERE], [ELSEWHERE]]


@limit("NAT probes echoed")
def test_echoes_come_back_at_three_in_ten_seconds(bench):
    for _ in range(2):
        assert replies(bench, [request(bench, m.Probe(bytes(8), PUBLIC)) for _ in range(5)], PUBLIC) == 3
        bench.wait(10.01)


@limit("Seeds in one DNS name")
async def test_only_the_first_seeds_of_a_name_are_used(network):
    async def resolve_txt(name):
        return [f"{place(number)[0]}:4121" for number in range(40)]

    seeds, transport = Seeds("dns:seeds.test"), network.transport()
    transport.resolve_txt = resolve_txt
    await seeds.look_up("dns:seeds.test", transport)
    assert seeds.seeds == list(map(place, range(32)))


@limit("Proof; AIDs whose latest proof is remembered")
def test_a_proofs_size_and_date():
    def padded(size):
        fields = cbor2.loads(signer.proof)
        return cbor.encode(fields | {99: bytes(300 + size - len(cbor.encode(fields | {99: bytes(300)})))})

    signer = (identity := Identity.generate())._signer
    assert read_proof(padded(1024)).aid == signer.aid
    with pytest.raises(InvalidIdentity, match="over 1024 bytes"):
        read_proof(padded(1025))
    claim = signer.aid, signer.key.public, signer.proof
    delegation.DelegationVerifier().verify(*claim, identity.issued_at - 300)
    with pytest.raises(InvalidIdentity, match="ahead"):
        delegation.DelegationVerifier().verify(*claim, identity.issued_at - 301)


@limit("Proof; AIDs whose latest proof is remembered")
def test_the_rotation_that_was_used_longest_ago_is_forgotten(bench, monkeypatch):
    assert delegation.AIDS_REMEMBERED == 50_000
    monkeypatch.setattr(delegation, "AIDS_REMEMBERED", 2)
    memory, identities = delegation.DelegationVerifier(), [Identity.generate() for _ in range(3)]
    for one in identities:
        memory.verify(one.aid, one._signer.key.public, one._signer.proof, one.issued_at)
    earlier = [Delegation(one.aid, bench.asker.key.public, 1) for one in identities]
    assert [bool(memory.superseded_at(grant)) for grant in earlier] == [False, True, True]


def fill(bench):
    """Give the machine what makes its replies largest. Return the key of the largest record."""
    for number in range(20):
        bench.befriend(bench.signer(), place(number))
    key = node_id((owner := bench.signer()).aid)
    bench.ask(m.Store(key, largest(bench, owner, 1)), ELSEWHERE)
    return key, owner


def largest(bench, owner, seq, size=1026):
    spare = size - len(bench.record(owner, 3, bytes(300), seq=seq).encode())
    return bench.record(owner, 3, bytes(300 + spare), seq=seq)


def sent_to(bench, host, seconds=0):
    """The bytes of each kind of message towards a host that never answers, resent ones included."""
    sizes, ends_at = Counter(), bench.now.mono + seconds
    while True:
        for send in outputs(bench):
            if send.address[0] == host:
                sizes[type(send.body)] += len(send.datagram)
        if bench.now.mono >= ends_at:
            return sizes
        bench.now = bench.now._replace(mono=min(bench.dht.deadline, ends_at))
        bench.dht.handle_timeout(bench.now)


@limit(UNPROVEN)
@pytest.mark.parametrize(
    ("kind", "ports", "ratio_max"),
    [
        ("ping", 1, 4.2),
        ("nodes", 1, 10),
        ("values", 1, 10),
        ("values", 240, 10),
        ("store", 1, 2),
        ("probe", 1, 4.2),
    ],
)
def test_what_requests_from_a_silent_address_draw(bench, kind, ratio_max, ports):
    """Each draws its reply, and a ping that is sent three times."""
    key, owner = fill(bench)
    body = {
        "ping": m.Ping(bench.asker.aid),
        "nodes": m.FindNode(key),
        "values": m.FindValue(key),
        "store": m.Store(key, bench.record(owner, 4, b"")),
        "probe": m.Probe(bytes(8), PUBLIC),
    }[kind]
    datagram = request(bench, body)
    for port in range(ports):
        bench.dht.handle_datagram(datagram, (PUBLIC[0], 1000 + port), bench.now)
    each = sent_to(bench, PUBLIC[0], 10).total() / min(ports, 200)
    assert 0 < each <= ratio_max * len(datagram)


@limit(UNPROVEN, "Requests")
def test_a_contacts_request_that_is_replayed_has_a_strangers_ration(bench):
    """A request does not name its receiver, so whoever got one can send it on from a forged address."""
    bench.befriend(friend := bench.signer(), PUBLIC)
    bench.wait(1)
    assert replies(bench, [request(bench, m.FindNode(KEY), friend)] * 250, PUBLIC) == 1 + 200
    assert replies(bench, [request(bench, m.FindNode(KEY), friend)], PUBLIC) == 1


@limit(UNPROVEN)
def test_a_subscription_from_a_silent_address_draws_one_push_sent_twice(bench):
    key, owner = fill(bench)
    bench.dht.handle_datagram(datagram := request(bench, m.FindValue(key, subscribe=True)), PUBLIC, bench.now)
    for seq in range(2, 6):
        store = m.Store(key, largest(bench, owner, seq))
        bench.dht.handle_datagram(request(bench, store), ELSEWHERE, bench.now)
    sizes = sent_to(bench, PUBLIC[0], 10)
    assert 2300 < sizes[m.Push] <= 2 * 1200 and sizes.total() <= 24.5 * len(datagram)


@limit(UNPROVEN, "Subscriptions")
def test_pushes_to_a_silent_origin_are_rationed_however_many_it_has_saved_up(bench):
    owners = [bench.signer() for _ in range(30)]
    for owner in owners:
        datagram = request(bench, m.FindValue(node_id(owner.aid), subscribe=True))
        for port in range(1, 9):
            bench.dht.handle_datagram(datagram, (PUBLIC[0], port), bench.now)
        sent_to(bench, PUBLIC[0], 0.2)
    for owner in owners:
        store = m.Store(node_id(owner.aid), bench.record(owner, 3, b"x"))
        bench.dht.handle_datagram(request(bench, store), ELSEWHERE, bench.now)
    assert sum(isinstance(send.body, m.Push) for send in outputs(bench)) == 200


@limit(UNPROVEN, "Subscriptions")
@pytest.mark.parametrize(("is_proven", "told"), [(False, [200, 50]), (True, [220, 220])])
def test_news_of_parcels_is_rationed_unless_the_subscriber_has_answered_us(bench, is_proven, told):
    if is_proven:
        bench.befriend(bench.asker, PUBLIC)
    bench.tell(m.FindValue(KEY, subscribe=True))
    for expected in told:
        for _ in range(220):
            bench.dht.responder.handle_parcel(KEY, bench.now)
        assert len(outputs(bench)) == expected
        bench.now = bench.now._replace(mono=bench.now.mono + 1)
