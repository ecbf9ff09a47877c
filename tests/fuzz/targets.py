"""The parsers of the core.

Where a format is signed or sealed, the target signs or seals what it is given, as a hostile peer would.
"""

import base64
import json
from random import Random

import a2al
from a2al.core import Dht, Instant, QuicEndpoint, Record, Signer, cbor, is_quic, node_id
from a2al.core.addresses import Path, Scope, parse_address
from a2al.core.dht import messages as m
from a2al.core.dht import payloads
from a2al.core.dht.duplicates import Heartbeat
from a2al.core.errors import A2ALError, Malformed
from a2al.core.identity import delegation as proof
from a2al.core.identity import files
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.identity.hashes import sha256
from a2al.core.messages import (
    cancelling,
    contacts,
    envelopes,
    handover,
    headers,
    inbox_copies,
    letters,
    mailbox,
    mailbox_files,
    notes,
    outcomes,
    pieces,
)
from a2al.core.nat import hub, ice, signaling, stun, turn
from a2al.core.nat.kinds import LocalCandidates, NatKind
from a2al.core.nat.rendezvous import Rendezvous
from a2al.core.network_key import NetworkCipher, NetworkKey
from a2al.core.objects import wire
from a2al.core.objects.refs import Attachment
from a2al.core.objects.sealing import SealedFile
from a2al.core.quic import certificates, control, withdrawal
from a2al.core.rooms import entries, frames, values
from a2al.core.rooms import letters as room_letters
from tests.fuzz.registry import each, target
from tests.support.link import CLIENT, SERVER, Link

NOW = Instant(0.0, 1.8e9)
PLACE = ("198.51.100.1", 4121)
ALICE, BOB = (Signer.from_seed(bytes([number]) * 32) for number in (1, 2))
DELEGATES = [
    a2al.MasterKey.generate(kind=kind).delegate()._signer for kind in ("native", "ethereum", "paralism")
]


def signed(type, payload):
    return Record.sign(ALICE, type, payload, seq=1, timestamp=int(NOW.wall), ttl_s=3600)


def fed(*datagrams):
    """A whole DHT machine, which has had these and has answered."""
    dht = Dht(BOB, Random(0), NOW)
    for datagram in datagrams:
        dht.handle_datagram(datagram, PLACE, NOW)
    dht.drain(NOW)
    return dht


_KEY, _CONTACTS = node_id(ALICE.aid), (m.NodeContact(ALICE.aid, PLACE),)
_LOCATION = payloads.encode_location(
    [PLACE], 2, ["ws://hub.example:80"], letters=True, mailboxes=[PLACE, ("mail.example", 1)]
)
_RECORD = signed(1, _LOCATION)
_BODIES = [
    *(m.Ping(ALICE.aid, _KEY), m.Pong(ALICE.aid, PLACE), m.FindNode(_KEY), m.Nodes(_CONTACTS, PLACE)),
    *(m.FindValue(_KEY, 1, True, b"a"), m.Values(_CONTACTS, PLACE, (_RECORD,), b"a", True, True)),
    *(m.Store(_KEY, _RECORD), m.Stored(True, True, 1, (m.Hint(128, 1, (_KEY,)),))),
    *(m.Probe(bytes(8), PLACE), m.Echo(bytes(8)), m.Push(_KEY, _RECORD), m.Pushed(_KEY, _KEY, True)),
]


@target(*(m.encode_message(ALICE.key, bytes(20), body, m.Features.PAGING) for body in _BODIES))
def dht_message(data):
    fed(data)
    envelope = cbor.Fields.decode(data)
    header, body = (cbor.encode(envelope.map(key).raw) for key in (1, 2))
    signature = ALICE.key.sign(b"a2al-msg\0" + header + body)
    fed(resigned := cbor.encode(envelope.raw | {3: ALICE.key.public, 4: signature}))
    m.decode_message(resigned)


@target(
    _LOCATION,
    payloads.encode_listing(a2al.Listing(ALICE.aid, "a.b", "n", "b", ["t"], ["p"], {"k": [1]})),
    payloads.encode_profile(a2al.Profile(ALICE.aid, "n", "b", ["p"], ["s"], ["m"], b"h", {"k": "v"})),
    cbor.encode({1: bytes(BOB.aid), 2: bytes(ALICE.aid), 3: bytes(32), 4: b"sealed", 5: bytes(12)}),
    _RECORD.encode(),
)
def record(data):
    def location(payload):
        found = payloads.decode_location(ALICE.aid, payload, 0)
        extensions = (
            payloads.takes_letters(payload),
            payloads.takes_all_letters(payload),
            payloads.named_mailboxes(payload),
        )
        return payloads.dialable(found), signaling.read_hubs(found.hubs), extensions

    keys = {1: _KEY, 2: _KEY, 0x10: payloads.capability_key("a.b"), 0x80: node_id(BOB.aid)}
    stores = [m.Store(key, signed(type, data)) for type, key in keys.items()]
    fed(*(m.encode_message(ALICE.key, bytes(20), body) for s in stores for body in (s, m.FindValue(s.key))))
    listing, profile = payloads.decode_listing, payloads.decode_profile
    each(data, Record.decode, location, lambda p: listing(ALICE.aid, p), lambda p: profile(ALICE.aid, p))


@target(Heartbeat(bytes(8), bytes(8), (bytes(8),), "192.0.2.1:4121").encode(ALICE.aid))
def heartbeat(data):
    Heartbeat.decode(data)


@target(*(signer.proof for signer in DELEGATES), errors=(a2al.InvalidIdentity,))
def delegation(data):
    proof.verify_proof(data).check_time(proof.read_proof(data).issued_at)


_CERTIFICATES = [certificates.make_certificate(signer) for signer in (ALICE, *DELEGATES)]
_NEGATIVE_SERIAL = _CERTIFICATES[0].replace(
    b"\xa0\x03\x02\x01\x02\x02\x01\x01", b"\xa0\x03\x02\x01\x02\x02\x01\x8e"
)


@target(*_CERTIFICATES, _NEGATIVE_SERIAL, errors=(a2al.InvalidIdentity,))
def certificate(data):
    certificates.read_certificate(data)


@target(
    *(json.dumps(files.signer_document(signer)).encode() for signer in DELEGATES),
    json.dumps({"aid": str(ALICE.aid), "master_private_key_hex": ALICE.key.secret.hex()}).encode(),
    json.dumps({"ethereum_private_key_hex": "11" * 32}).encode(),
    b'{"v": 1, "kdf": "pbkdf2-sha256", "iter": 1, "salt": "AAAA", "iv": "AAAAAAAAAAAAAAAA", "data": "AAAA"}',
    errors=(a2al.InvalidIdentity,),
)
def key_file(data):
    # The rounds of a password's hash are slow by design, and have their own limit.
    is_slow = data.count(b"iter") != data.count(b'"iter": 1,')
    document = files.read_document(data, None if is_slow else "password")
    each(document, files.read_signer, files.read_master, errors=(a2al.InvalidIdentity,))


_INVITE = contacts.Invite(
    bytes(15), ALICE.aid, 1, "name", contacts.Introduction((PLACE,), (signaling.Hub.at(PLACE),))
)
_TEXTS = [
    _INVITE.encode(),
    str(values.RoomLink(ALICE.aid, _KEY)),
    "wss://[2001:db8::1]:443/x",
    "example.org:4121",
]


@target(*(text.encode() for text in [*_TEXTS, *(str(one.aid) for one in DELEGATES)]), errors=(ValueError,))
def pasted_text(data):
    def parsed_by(parse):
        def strictly(text):
            try:
                return parse(text)
            except ValueError as error:  # ours are sentences, and a library's are not
                assert isinstance(error, A2ALError) or (type(error) is ValueError and str(error)[-1] == ".")
                raise

        return strictly

    contacts.token_in(text := data.decode(errors="surrogateescape"))
    parsers = a2al.AID, contacts.Invite.decode, values.RoomLink.parse, signaling.Hub.parse, parse_address
    each(text, *map(parsed_by, parsers), errors=(ValueError,))


@target(
    cbor.encode({1: bytes(ALICE.aid), 2: 1, 3: "n", 4: [bytes(6)], 5: ["ws://a:1"]}),
    errors=(a2al.InvalidInvite,),
)
def invite_content(data):
    whole = bytes(15) + data[:600]
    text = base64.b32encode(whole + sha256(whole)[:4]).decode().rstrip("=").lower()
    contacts.Invite._read(text, len(text)).introduction.source_scope  # noqa: B018


@target(
    control.Greeting(ALICE.aid, 1, True, relayed=True)._encode(),
    control.Welcome(PLACE, (_RECORD.encode(),), True, True, True, True)._encode(),
    control.AdmissionRequest(b"token").encode()[4:],
    control.ADMISSION_ALLOWED,
    withdrawal.write_request(bytes(withdrawal.TICKET_BYTES), 4)[4:],
    withdrawal.WithdrawalAnswer(withdrawal.WithdrawalVerdict.SEEN, 1).encode(),
)
def stream_opening(data):
    readers = (
        control.read_greeting,
        control.read_admission_request,
        control.read_admission_result,
        notes.read_direct,
    )
    control.read_magic(data, False)
    history = withdrawal.ConnectionHistory(b"secret", Random(0), Instant(0, 0))
    history.add(bytes(withdrawal.TICKET_BYTES), withdrawal.SeenStreams(0))
    whole = (
        control.read_welcome,
        withdrawal.WithdrawalAnswer.decode,
        lambda d: history.withdraw(d, Instant(0, 0)),
    )
    each(data, *whole, *(lambda d, r=r, e=e: r(d, e) for r in readers for e in (False, True)))


_FILE = Attachment(a2al.ObjectRef(_KEY.hex(), "name", 1), "grant")
_HEADERS = headers.encode({"name": "välue"})
_CHAT = letters.Letter(
    "00" * 16,
    letters.LetterKind.CHAT,
    1,
    1,
    b"hi",
    0,
    "11" * 16,
    1,
    _FILE.encode(),
    bytes(letters.SALT_BYTES),
    _HEADERS,
)
_REQUEST = envelopes.ContactRequest(
    "note", bytes(15), "name", hubs=_INVITE.introduction.hubs
).encode_with_work(ALICE.aid, BOB.aid, 1)
_PLACE = pieces.PiecePlace("11" * 16, "33" * 32, 1, 0, room=bytes(32), is_optional=True)
_PIECE = letters.Letter(_PLACE.letter_id, letters.LetterKind.PIECE, 1, 1, b"x", salt=bytes(8), piece=_PLACE)
_BATCH = letters.Batch((_CHAT, _PIECE), (letters.LetterReceipt("22" * 16, letters.LetterVerdict.TAKEN),))
_INNER = envelopes.write_inner(_CHAT, ALICE.aid, BOB.aid, NOW.wall)


@target(*map(cbor.encode, [{16: _BATCH.fields()}, {1: 3, 2: b"text"}, {1: 4, 2: _INNER}]))
def sealed_note(data):
    sealer = notes.Sealer(ALICE, proof.Delegation(BOB.aid, BOB.key.public, 0), NOW.wall)
    each(
        data,
        lambda payload: notes.open_note(signed(0x80, payload), BOB.aid, [BOB.key]),
        lambda plain: notes.open_note(
            signed(0x80, sealer.seal(cbor.Fields.decode(plain).raw, b"")), BOB.aid, [BOB.key]
        ),
    )


@target(
    _INNER[13:],
    _REQUEST,
    _INNER,
    _FILE.encode().encode(),
    values.write_invitation(values.RoomLink(ALICE.aid, _KEY), "t", [BOB.aid]),
    _HEADERS.encode(),
)
def json_body(data):
    def request(body):
        read = envelopes.ContactRequest.read(body)
        return read.has_work(ALICE.aid, BOB.aid, 1), read.note.encode(), read.name.encode()

    values.Invitation.read(values.INVITATION_NOTE, data)
    headers.decode(headers.checked(data.decode(errors="replace")))
    Attachment.described(_KEY, data)[0].encode().encode()
    chat = lambda body: envelopes.read_letter(b"chat.msg", body, ALICE.aid, BOB.aid, "", 0).size  # noqa: E731
    each(data, chat, request, lambda inner: envelopes.split_inner(inner, True))


_RELEASE = handover.sign_release(BOB, [bytes(mailbox.DIGEST_BYTES)], 1)
_PARCEL = Record.sign(
    ALICE, 0x81, cbor.encode({1: bytes(BOB.aid), 2: bytes(ALICE.aid)}), seq=1, timestamp=1, ttl_s=1
)


@target(
    *map(
        cbor.encode,
        [
            mailbox.DepositRequest(BOB.aid, (mailbox.Parcel(bytes(mailbox.TAG_BYTES), 1, b"data"),)).fields(),
            mailbox.DepositRequest(BOB.aid, is_named=True, after=bytes(mailbox.TAG_BYTES)).fields(),
            mailbox.DepositReply((), free_bytes=1).fields(),
            letters.Batch(mailboxes=(PLACE, ("mail.example", 1))).fields(),
            mailbox.WithdrawRequest(BOB.aid, (_RELEASE,)).fields(),
            mailbox.CollectRequest((1,), 1, releases=(_RELEASE,)).fields(),
            mailbox.OfferRequest(BOB.aid, (bytes(mailbox.DIGEST_BYTES),), (_RELEASE,)).fields(),
            mailbox.CopyRequest(BOB.aid, (mailbox.Parcel(bytes(mailbox.TAG_BYTES), 1, b"data"),)).fields(),
            mailbox.ParcelPage({1: b"data"}, 1).fields(),
            mailbox.DepositReply((bytes(mailbox.TAG_BYTES),), True).fields(),
            mailbox.LackingReply((bytes(mailbox.DIGEST_BYTES),), (_RELEASE,)).fields(),
            _BATCH.fields(),
        ],
    )
)
def mail_frame(data):
    batch = lambda fields: letters.Batch.read(fields, ALICE.aid, BOB.aid)  # noqa: E731
    answers = mailbox.ParcelPage.read, mailbox.DepositReply.read, mailbox.LackingReply.read
    each(cbor.Fields.decode(data), mailbox.read_request, *answers, mailbox.WithdrawReply.read, batch)


_LARGE = Attachment(a2al.ObjectRef(_KEY.hex(), "name", 2**20 + 1), _KEY.hex()).waiting_at([PLACE, ("::1", 1)])
_SEALED = SealedFile.of(ALICE.aid, _LARGE)


@target(
    *(
        cbor.encode(value.fields())
        for value in (
            mailbox_files.PutFile(_SEALED.handle, 1, (BOB.aid,)),
            mailbox_files.QueryFile(ALICE.aid, _SEALED.handle),
            mailbox_files.GetFile(ALICE.aid, _SEALED.handle, 1),
            mailbox_files.ReleaseFile(ALICE.aid, _SEALED.handle),
            mailbox_files.FileStatus(mailbox_files.FileState.HELD, 1),
        )
    )
)
def mailbox_file_frame(data):
    each(cbor.Fields.decode(data), mailbox_files.read_request, lambda f: mailbox_files.FileStatus.read(f, 1))


@target(_SEALED.seal(2**20, b"x", Random(0)))
def sealed_piece(data):
    assert _SEALED.open(_SEALED.sealed_offset(2**20), data) in (b"", b"x")


@target(_LARGE.encode().encode())
def large_attachment(data):
    attachment = Attachment.decode(data.decode(errors="replace"))
    if attachment is None:
        raise Malformed("it is no attachment")
    assert Attachment.decode(attachment.encode()) == attachment
    SealedFile.of(ALICE.aid, attachment)


@target(_RELEASE.data, _PARCEL.encode(), bytes(2 * mailbox.DIGEST_BYTES))
def mail_copy(data):
    def copy(data):
        handover.verify_copy(record := handover.read_copy(data, BOB.aid), DelegationVerifier())
        return handover.ttl_of_copy(record, 1, 1)

    def release(data):
        return handover.verify_release(handover.read_release(mailbox.Release(1, data)), DelegationVerifier())

    def signed_release(payload):
        return release(Record.sign(BOB, 0x82, payload, seq=0, timestamp=1, ttl_s=0).encode())

    handover.digest(ALICE.aid, data)
    each(data, copy, release, signed_release)


@target(cancelling.CancelRequest(1, bytes(letters.SALT_BYTES), True).encode())
def cancel_request(data):
    cancelling.CancelRequest.decode(data).message_id(ALICE.aid, BOB.aid)


@target(outcomes.Outcome(outcomes.STATUSES[0], "why").encode())
def outcome(data):
    assert outcomes.Outcome.decode(data).reason.isprintable()


_COPY = inbox_copies.InboxCopy(_BATCH.letters[0], proof.Delegation(ALICE.aid, _KEY, 1), True, True, 1, 1)


@target(cbor.encode(_COPY.fields()), inbox_copies.seal(_COPY, BOB, b"", 1).data)
def inbox_copy(data):
    def rewritten(data):
        copy = inbox_copies.InboxCopy.read(cbor.Fields.decode(data), BOB.aid)
        return inbox_copies.InboxCopy.read(cbor.Fields.decode(cbor.encode(copy.fields())), BOB.aid)

    each(data, rewritten, lambda data: inbox_copies.unseal(data, BOB.aid, [BOB.key], DelegationVerifier(), 1))


_ENTRY = entries.EntryContent(
    bytes(ALICE.aid), (_KEY,), 1, "invite", _KEY, (bytes(BOB.aid),), entries.target_body(BOB.aid), _KEY
)
_ERASED = entries.EntryContent(bytes(ALICE.aid), (_KEY,), 1, "task", _KEY, (bytes(BOB.aid),))
_RETRACTION = entries.EntryContent(
    bytes(ALICE.aid), (_KEY,), 2, "retract", _KEY, body=entries.retraction_body(_ERASED)
).sign(ALICE.key)


@target(
    _ENTRY.sign(ALICE.key).encode(),
    entries.Tombstone.sign(_ERASED, _RETRACTION, DELEGATES[0]).encode(),
    frames.Have((_KEY,), 1, (_KEY,), True).encode()[5:],
    frames.write_entries(frames.FrameType.GIVE, [b"entry"])[5:],
    entries.write_pairs(entries.AuthorKey(b"", one.key.public, one.proof) for one in (ALICE, DELEGATES[0])),
)
def room_frame(data):
    def entry(wire):
        fields = cbor.Fields.decode(wire).raw
        core = {1: fields.get(2), 2: fields.get(4), 3: fields.get(5), 4: fields.get(6)}
        core |= cbor.sparse({key - 2: fields.get(key) for key in range(7, 11)})
        return entries.EntryHeader.of(
            entries.SignedEntry.decode(cbor.encode(fields | {1: sha256(cbor.encode(core))})), 1, _KEY
        )

    keys = lambda payload: [entries.AuthorKey.proven(*pair) for pair in entries.read_pairs(payload)[:3]]  # noqa: E731
    each(
        data,
        entry,
        entries.SignedEntry.decode,
        lambda wire: entries.Tombstone.decode(wire, lambda pair: entries.AuthorKey.proven(*pair)),
        frames.Have.read,
        frames.read_entries,
        frames.read_count,
        frames.read_want,
        keys,
    )


_KEYS = entries.write_pairs(
    entries.AuthorKey(b"", one.key.public, one.proof) for one in (ALICE, DELEGATES[0])
)
_COVERAGE = room_letters.Coverage((_KEY,), (bytes(BOB.aid),))
_WIRES = _ERASED.sign(ALICE.key).encode(), _RETRACTION.encode()


@target(room_letters.EntriesLetter(_KEY, _WIRES, _KEYS, _COVERAGE, True, True).encode(), _COVERAGE.encode())
def room_letter(data):
    def keep(body):
        kept = room_letters.index(room_letters.EntriesLetter.decode(body), verifies_retractions=True)
        whole = [entry.wire for entry in kept if entry.id]
        return [room_letters.erased(whole[0], entry.wire, BOB) for entry in kept if entry.retracts]

    each(data, keep, room_letters.Coverage.decode)


@target(
    b"GET /cas/%b HTTP/1.1\r\nHost: cas\r\nRange: bytes=5-\r\n\r\n" % _KEY.hex().encode(),
    b"GET /cas/%b HTTP/1.1\r\nHost: cas\r\nRange: bytes=5-9\r\n\r\n" % _KEY.hex().encode(),
    b"OPTIONS * HTTP/1.1\r\nHost: cas\r\n\r\n",
    b"HTTP/1.1 206 Partial\r\nContent-Range: bytes 2-5/6\r\nContent-Length: 4\r\n\r\nbody",
    wire.write_head(wire.ObjectRequest(_KEY.hex(), 2, 6), 9, 0.04)[0] + b"body",
    b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nbody\r\n0\r\n\r\n",
    errors=(wire.ObjectRefused, Malformed),
)
def object_http(data):
    def response(answer, size=None, asked_to=None):
        reader = wire.ObjectResponse(2, size, 1000, asked_to)
        for piece in (answer[:20], answer[20:], b""):
            if not reader.is_whole:
                reader.feed(piece)
        return reader

    def request(asked):
        parsed, _ = wire.read_request(asked, True)
        _, span = wire.write_head(parsed, 8, 0.04)
        assert 0 <= span.start < span.stop <= 8

    each(
        data,
        response,
        lambda answer: response(answer, 9, 6),
        request,
        errors=(wire.ObjectRefused, Malformed),
    )


def _stun(method, kind, attributes, key=None):
    return stun.encode(method, kind, bytes(12), attributes, key)


@target(
    _stun(1, stun.StunKind.REQUEST, {6: b"a:b", 0x24: bytes(4), 0x25: b"", 0x802A: bytes(8)}, b"key"),
    _stun(3, stun.StunKind.ERROR, {**stun.error(401, "no"), 0x14: b"realm", 0x15: b"nonce"}),
    _stun(3, stun.StunKind.SUCCESS, {0x16: PLACE, 0x20: ("2001:db8::1", 1)}),
    _stun(7, stun.StunKind.INDICATION, {0x12: PLACE, 0x13: b"data"}),
    _stun(stun.StunMethod.PUNCH, stun.StunKind.REQUEST, {0xC0A1: b"name", 0xC0A2: b"caller"}),
)
def stun_message(data):
    allocation = turn.Allocation(
        "user", "password", Random(0), Instant(0, 0), reliable=True, first_timeout_s=1
    )
    for _ in range(2):
        for request in allocation.drain(Instant(0, 0)):
            allocation.handle_frame(data[:8] + request[8:20] + data[20:], Instant(0, 0))
    stun.split(data)
    ice.CheckKeys(Random(0)).verify(message := stun.decode(data))
    meeting = _meeting()
    meeting.handle_stun(message, Path(PLACE), Instant(0, 0))
    meeting.drain(Instant(0, 0))
    board = hub.SignalingHub()
    board.handle_request(link := board.admit("one", Instant(0, 0)), "/signal", Instant(0, 0))
    board.handle_message(link, signaling.encode(signaling.Register("name")), Instant(0, 0))
    board.handle_punch_request(message, PLACE, Instant(0, 0))


def _meeting():
    vantage, ours = (
        LocalCandidates(NatKind.RESTRICTED, (PLACE,), (), (("10.0.0.1", 1),)),
        signaling.IceCredentials("u", "p"),
    )
    meeting = Rendezvous(
        ours, vantage, Scope.PUBLIC, Random(0), Instant(0, 0), known=False, opening_s=0, answer_timeout_s=1
    )
    meeting.handle_relay(("198.51.100.2", 1), Instant(0, 0))
    meeting.handle_signal(ours, NOW)
    return meeting


_WORDS = [
    *(signaling.Register("name"), signaling.Incoming("room", "a", "b"), signaling.IceCredentials("u", "p")),
    signaling.Candidate(("192.0.2.1", 1), "srflx", 1),
    signaling.PunchRequest("a", "b", ("192.0.2.1", 1), bytes(12)),
    *(signaling.PunchOffer((("192.0.2.1", 1),), 4, 1, is_answer) for is_answer in (False, True)),
]


@target(*map(signaling.encode, _WORDS), b"/ice?room=r&target=a&caller=b")
def hub_message(data):
    board, meeting = hub.SignalingHub(), _meeting()
    board.handle_request(link := board.admit("one", Instant(0, 0)), "/signal", Instant(0, 0))
    board.handle_message(link, data, Instant(0, 0))
    board.handle_request(caller := board.admit("other", Instant(0, 0)), data.decode("latin-1"), Instant(0, 0))
    for guest in (link, caller):
        board.handle_closed(guest)
    meeting.handle_signal(word := signaling.decode(data), NOW)
    for output in [*meeting.drain(Instant(0, 0)), *meeting.drain(Instant(1, 0))]:
        if hasattr(output, "signal"):
            signaling.encode(output.signal)
    if word is None:
        raise Malformed("it is ignored")


def _first_flight():
    (link := Link()).dial()
    return link.endpoints[CLIENT].drain(NOW)[0].datagrams[0]


@target(_first_flight())
def quic_datagram(data):
    if not is_quic(data):
        raise Malformed("it is not for QUIC")
    endpoint = QuicEndpoint(BOB)
    endpoint.handle_datagrams([data.ljust(1200, b"\0")], SERVER, NOW)
    if not endpoint.drain(NOW):
        raise Malformed("it is ignored")


_NETWORK_KEY = NetworkKey("the key of a network that is being fuzzed")


@target(b"\x00\x05hello", b"\x01\x00" + bytes(256))
def private_network(data):
    """As an outsider's bytes, which must all be refused, and as a member's length and frame."""
    guest, hub = NetworkCipher(_NETWORK_KEY, Random(0)), NetworkCipher(_NETWORK_KEY, Random(1))
    assert hub.decrypt_datagrams([data]) == []
    salt, hello = guest.begin_link()
    answer, hubs_end = hub.accept_link(hello)
    sending = guest.finish_link(salt, answer)._sending
    if not hubs_end.decrypt(sending.encrypt(data[:2]) + sending.encrypt(data[2:])):
        raise Malformed("the frame is not whole")
