"""The DHT as a user of `a2al.core.dht` drives it, with public names alone."""

import inspect
import typing
from random import Random

import pytest

import a2al
from a2al.core import Instant, Malformed, Signer, dht, node_id

NOW = Instant(0.0, 1_800_000_000.0)
SEED, MEMBER, SEEKER = (("198.51.100.1", 4121), ("198.51.100.2", 4121), ("198.51.100.3", 4121))


class Swarm:
    """Three machines that have joined each other, and lose nothing between them."""

    def __init__(self, announce=(MEMBER,)):
        random = Random(0)
        self.signers = {at: Signer.from_seed(random.randbytes(32)) for at in (SEED, MEMBER, SEEKER)}
        self.nodes = {
            at: dht.Dht(signer, random, NOW, announce=announce if at == MEMBER else [at])
            for at, signer in self.signers.items()
        }
        self.member = self.signers[MEMBER]
        self.nodes[MEMBER].host(self.member, NOW)
        self.nodes[MEMBER].join(NOW)
        self.nodes[SEEKER].join(NOW)
        self.settle()

    def settle(self):
        """Deliver datagrams until there are no more, and return the other outputs."""
        events = []
        while outputs := [(at, one) for at, node in self.nodes.items() for one in node.drain(NOW)]:
            for at, output in outputs:
                match output:
                    case dht.Send(to, _, datagram) | dht.Commit(reply=dht.Send(to, _, datagram)):
                        self.nodes[to].handle_datagram(datagram, at, NOW)
                    case dht.SeedsWanted():
                        self.nodes[at].handle_seeds([SEED], [], NOW)
                    case _:
                        events.append(output)
        return events

    def search(self, key, type):
        self.nodes[SEEKER].search(key, type, NOW)
        [ended] = [event for event in self.settle() if isinstance(event, dht.SearchEnded)]
        return ended.sightings


def test_a_found_endpoint_gives_only_the_addresses_that_may_be_dialled():
    swarm = Swarm(announce=[("192.168.1.2", 4121), ("node.example", 4121), MEMBER])
    [found] = swarm.search(node_id(swarm.member.aid), dht.RecordType.ENDPOINT)
    assert found.addresses() == [MEMBER]
    assert "quic://node.example:4121" in found.location().endpoints


def test_a_published_listing_is_found_and_has_no_addresses():
    swarm = Swarm()
    listing = a2al.Listing(swarm.member.aid, "lang.translate", name="Ada")
    key = dht.capability_key(listing.capability)
    spec = dht.RecordSpec(key, dht.RecordType.LISTING, dht.encode_listing(listing))
    swarm.nodes[MEMBER].publish(listing.aid, spec, NOW)
    assert dht.RecordsPublished(key, listing.aid, holders=2) in swarm.settle()
    [found] = swarm.search(key, dht.RecordType.LISTING)
    assert dht.decode_listing(listing.aid, found.verified.record.payload) == listing
    with pytest.raises(ValueError, match="Only an endpoint record"):
        found.addresses()


def test_a_subscriber_is_sent_what_is_posted():
    swarm = Swarm()
    key = node_id(swarm.member.aid)
    swarm.nodes[SEEKER].subscribe(key, NOW)
    swarm.search(key, 3)
    record = dht.Record.sign(swarm.member, 3, b"new", seq=1, timestamp=int(NOW.wall), ttl_s=60)
    number = swarm.nodes[MEMBER].post(key, [record], NOW)
    events = swarm.settle()
    assert dht.NotesPosted(number, holders=2) in events
    assert dht.RecordPushed(key, dht.verify_record(key, record, NOW.wall)) in events


def test_a_node_has_left_once_its_contacts_have_answered():
    swarm = Swarm()
    node = swarm.nodes[SEED]
    assert not node.has_left
    node.leave(NOW)
    assert not node.has_left
    assert dht.LeaveProgressed() in swarm.settle()
    assert node.has_left


def test_records_and_messages_are_signed_and_verified():
    signer = Signer.from_seed(bytes(32))
    key, payload = node_id(signer.aid), dht.encode_location([SEED])
    record = dht.Record.sign(signer, dht.RecordType.ENDPOINT, payload, seq=1, timestamp=0, ttl_s=9)
    message = dht.decode_message(dht.encode_message(signer.key, bytes(20), dht.Store(key, record)))
    assert message == dht.DhtMessage(signer.aid, bytes(20), dht.Store(key, record))
    assert dht.verify_record(key, record, 9).record == record
    for wrong_key, wall in [(bytes(32), 0), (key, 10)]:
        with pytest.raises(Malformed):
            dht.verify_record(wrong_key, record, wall)


def test_every_type_of_the_package_that_a_public_name_mentions_is_public():
    def classes_in(hint):
        if typing.get_args(hint):
            return {one for argument in typing.get_args(hint) for one in classes_in(argument)}
        return {hint} if inspect.isclass(hint) else set()

    public = [getattr(dht, name) for name in dht.__all__]
    annotated = [one for one in public if not typing.get_args(one)]
    for kind in filter(inspect.isclass, public):
        for name, member in vars(kind).items():
            function = getattr(member, "fget", None) or getattr(member, "__func__", member)
            if inspect.isfunction(function) and (name[0] != "_" or (kind is dht.Dht and name == "__init__")):
                annotated.append(function)
    hints = [
        dht.Output,
        dht.Body,
        *(hint for one in annotated for hint in typing.get_type_hints(one).values()),
    ]
    mentioned = {one for hint in hints for one in classes_in(hint) if one.__module__.startswith(dht.__name__)}
    assert mentioned - {*public, a2al.Listing, a2al.Location, a2al.Profile} == set()
