"""The certificates and control messages that a2ald sent, we read."""

import pytest
from cryptography import x509

import a2al
from a2al.core import Malformed, Record, Signer
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.identity.keys import SigningKey
from a2al.core.quic import control
from a2al.core.quic.certificates import make_certificate, read_certificate
from tests.support.dht import PUBLIC, Bench
from tests.vectors import CONNECTIONS, each

STREAM_ZERO = {case["name"]: bytes.fromhex(case["bytes"]) for case in CONNECTIONS["stream_zero"]}
PYTHON, WEB = (
    Signer(
        a2al.AID(keys["aid"]),
        SigningKey.from_seed(bytes.fromhex(keys["operational_seed"])),
        bytes.fromhex(keys["delegation_proof"]),
    )
    for keys in CONNECTIONS["identities"].values()
)


@each(CONNECTIONS["certificates"])
def test_a2alds_certificates_prove_their_aids(case):
    grant = DelegationVerifier().verify(
        *read_certificate(bytes.fromhex(case["der"])), CONNECTIONS["captured_at"]
    )
    assert str(grant.aid) == case["aid"]


def test_our_certificate_has_a2alds_extension():
    [extension] = x509.load_der_x509_certificate(make_certificate(WEB)).extensions
    assert extension.value.value.hex() == CONNECTIONS["certificates"][0]["extension_value"]
    assert not extension.critical


def test_stream_zero():
    dialler = STREAM_ZERO["dialler"]
    assert control.Greeting(PYTHON.aid)._encode() == dialler
    assert control.read_greeting(dialler, ended=True) == control.Greeting(PYTHON.aid)
    assert all(control.read_greeting(dialler[:end], ended=False) is None for end in range(len(dialler) + 1))
    for name, count in [("acceptor", 0), ("acceptor_with_topic", 1)]:
        welcome = control.read_welcome(STREAM_ZERO[name])
        assert (welcome.seen_as, welcome.takes_admission) == (("127.0.0.1", 54766), True)
        assert [Record.decode(listing).aid for listing in welcome.listings] == [WEB.aid] * count
        assert welcome._encode() == STREAM_ZERO[name]


def test_an_admission_is_read_however_it_is_split_and_only_an_exact_yes_admits():
    data = control.AdmissionRequest(b"open sesame").encode()[4:]
    assert all(control.read_admission_request(data[:end], False) is None for end in range(len(data)))
    assert control.read_admission_request(data + b"GET", False) == (
        control.AdmissionRequest(b"open sesame"),
        len(data),
    )
    for payload in (b"", b"\x02", b"\x01\x01", b"\x01"):
        assert control.read_admission_result(bytes([5, 0, len(payload)]) + payload, False)[0] == (
            payload == b"\x01"
        )
    for endless in (b"\x7f\0\0" * 65, b"\x7f\x10\x01"):
        with pytest.raises(Malformed):
            control.read_admission_request(endless, False)


@pytest.mark.parametrize("case", ["its own", "another's", "damaged"])
def test_a_listing_in_a_welcome_is_held_only_if_it_is_valid_and_the_peers_own(case):
    bench = Bench(CONNECTIONS["captured_at"])
    [listing] = control.read_welcome(STREAM_ZERO["acceptor_with_topic"]).listings
    listing = listing.replace(b"lab.echo", b"lab.evil") if case == "damaged" else listing
    bench.dht.handle_listings((PYTHON if case == "another's" else WEB).aid, [listing], PUBLIC, bench.now)
    assert bench.dht.records_held == (case == "its own")
