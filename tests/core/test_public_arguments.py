"""The public DHT and QUIC machines name the argument that is wrong, at the call."""

import pickle
from random import Random

import pytest

from a2al import Identity
from a2al.core import Instant, Scope, Signer, dht, node_id, quic

SIGNER = Signer.from_seed(bytes(32))
ME, THERE, NOW = SIGNER.aid, ("192.0.2.1", 1), Instant(0.0, 1.8e9)

MISTAKES = [
    ("node", lambda _, __: quic.QuicEndpoint(Identity.generate())),
    ("node", lambda _, __: dht.Dht(Identity.generate(), Random(0), NOW)),
    ("random", lambda _, __: dht.Dht(SIGNER, None, NOW)),
    ("aid", lambda _, __: node_id(str(ME))),
    ("token", lambda _, __: quic.AdmissionRequest(b"x" * 257).encode()),
    ("token", lambda _, __: quic.AdmissionRequest("text").encode()),
    ("signer", lambda _, endpoint: endpoint.host(ME)),
    ("local", lambda _, endpoint: endpoint.dial(str(ME), ME, THERE, NOW)),
    ("peer", lambda _, endpoint: endpoint.dial(ME, str(ME), THERE, NOW)),
    ("address", lambda _, endpoint: endpoint.dial(ME, ME, "192.0.2.1:1", NOW)),
    ("address", lambda _, endpoint: endpoint.dial(ME, ME, ("localhost", 1), NOW)),
    ("now", lambda _, endpoint: endpoint.dial(ME, ME, THERE, NOW.wall)),
    ("datagrams", lambda _, endpoint: endpoint.handle_datagrams(b"\xc0", THERE, NOW)),
    ("now", lambda directory, _: directory.join(NOW.wall)),
    ("signer", lambda directory, _: directory.host(ME, NOW)),
    ("key", lambda directory, _: directory.search(ME, 0, NOW)),
    ("key", lambda directory, _: directory.search(bytes(ME), 0, NOW)),
    ("key", lambda directory, _: directory.subscribe(bytes(ME), NOW)),
    ("key", lambda directory, _: directory.post(bytes(ME), [], NOW)),
    ("seeds", lambda directory, _: directory.handle_seeds([("localhost", 1)], [], NOW)),
    ("backups", lambda directory, _: directory.handle_seeds([], ["192.0.2.1:1"], NOW)),
]


@pytest.mark.parametrize(("name", "mistake"), MISTAKES)
def test_a_wrong_argument_is_named_and_starts_nothing(name, mistake):
    directory, endpoint = dht.Dht(SIGNER, Random(0), NOW), quic.QuicEndpoint(SIGNER)
    with pytest.raises((TypeError, ValueError), match=f"`{name}`"):
        mistake(directory, endpoint)
    assert directory.drain(NOW) == endpoint.drain(NOW) == []


def test_a_held_record_can_be_pickled_and_given_to_the_next_run():
    first = dht.Dht(SIGNER, Random(0), NOW, announce=[THERE])
    first.host(SIGNER, NOW)
    first.search(node_id(ME), dht.RecordType.ENDPOINT, NOW)
    [found] = [output.sighting for output in first.drain(NOW) if isinstance(output, dht.Found)]
    held = dht.StoredRecord(found.verified, Scope.PUBLIC, "192.0.2.1", int(NOW.wall) + 600)

    other = Signer.from_seed(b"\x01" * 32)
    second = dht.Dht(other, Random(0), NOW, holdings=[pickle.loads(pickle.dumps(held))])
    second.search(node_id(ME), dht.RecordType.ENDPOINT, NOW)
    [again] = [output.sighting for output in second.drain(NOW) if isinstance(output, dht.Found)]
    assert again.verified == found.verified
