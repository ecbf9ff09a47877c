"""Reading and writing HTTP/1.1, with no stream."""

import pytest

from a2al.core.http.heads import BadMessage, MessageCutShort
from a2al.core.http.reading import HEAD_BYTES_MAX, MessageReader
from a2al.core.http.writing import InvalidMessage, write_request, write_response
from tests.fuzz.http_oracle import first_by_h11, read_messages

HOST = (b"host", b"a")
CHUNKED = b"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n"


def reader_of(data, *, ended=False):
    reader = MessageReader()
    reader.feed(data)
    if ended:
        reader.feed(b"")
    return reader


def test_requests_that_follow_each_other_are_told_apart_wherever_the_bytes_are_cut():
    data = (
        CHUNKED + b"4;a=b\r\n\r\n\r\n\r\n2\r\nno\r\n0\r\nHost: trailer\r\n\r\n"
        b"BREW pot HTTP/1.1\r\nHost: a\r\nUpgrade: h2c\r\nConnection: Upgrade\r\nContent-Length: 3\r\n\r\ntea"
        b"GET /?a HTTP/1.0\nA: b \n\n"
    )
    upgrade = [(b"upgrade", b"h2c"), (b"connection", b"Upgrade"), (b"content-length", b"3")]
    expected = [
        ((b"POST", b"/"), [HOST, (b"transfer-encoding", b"chunked")], b"\r\n\r\nno"),
        ((b"BREW", b"pot"), [HOST, *upgrade], b"tea"),
        ((b"GET", b"/?a"), [(b"a", b"b")], b""),
    ]
    for cut in range(1, len(data)):
        assert read_messages([data[:cut], data[cut:]], are_requests=True) == expected


@pytest.mark.parametrize(
    "data",
    [
        b"HTTP/1.1 200\r\n\r\nto the end",
        b"HTTP/1.0 200 OK\nA: b\n c\nB:\n\nbare line feeds",
        b"HTTP/1.1 200 OK\r\nA: \x01\xff\r\nContent-Length: 2 \r\n\r\nok",
        b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\nTransfer-Encoding: chunked\r\n\r\n2 \r\nok\r\n0\r\n\r\n",
        b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\ncontent-length: 2, 2\r\n\r\nok",
        b"HTTP/1.1 304 Same\r\nContent-Length: 9\r\n\r\n",
    ],
)
def test_what_old_servers_write_is_read_as_h11_reads_it(data):
    assert read_messages([data], are_requests=False)[0] == first_by_h11(data, is_request=False)


@pytest.mark.parametrize(
    ("data", "status"),
    [
        (b"\x16\x03\x01", 400),
        (b"GET / HTTP/1.1\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: a\r\nhost: b\r\n\r\n", 400),
        (b"GET /a b HTTP/1.1\r\nHost: a\r\n\r\n", 400),
        (b"PUT / HTTP/1.1\r\nHost: a\r\nContent-Length : 1\r\n\r\n", 400),
        (b"PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding : chunked\r\n\r\n", 400),
        (b"PUT / HTTP/1.1\r\n Content-Length: 1\r\nHost: a\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost : a\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: a\rb\r\n\r\n", 400),
        (b"GET / HTTP/1.1\r\nHost: a\0\r\n\r\n", 400),
        (b"PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: -1\r\n\r\n", 400),
        (b"PUT / HTTP/1.1\r\nHost: a\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\n", 400),
        (b"PUT / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: gzip, chunked\r\n\r\n", 501),
        (b"GET / HTTP/1.1\r\nHost: " + b"a" * HEAD_BYTES_MAX + b"\r\n\r\n", 431),
        (CHUNKED + b"2\nok\r\n0\r\n\r\n", 400),
        (CHUNKED + b"2\r\nokay\r\n0\r\n\r\n", 400),
        (CHUNKED + b"0\r\nA: " + b"a" * HEAD_BYTES_MAX, 431),
        (CHUNKED + b"1;" + b"a" * HEAD_BYTES_MAX, 431),
    ],
    ids=lambda value: str(value)[:70],
)
def test_a_bad_request_is_refused_with_its_status(data, status):
    reader = reader_of(data)
    with pytest.raises(BadMessage) as refusal:
        reader.read_request()
        reader.read_body()
    assert refusal.value.status == status


@pytest.mark.parametrize(
    "rest", [b"", b"Content-Length: 1\r\n\r\n", b"Transfer-Encoding: chunked\r\n\r\n0\r\n"]
)
def test_a_part_of_a_response_is_never_taken_for_the_whole(rest):
    reader = reader_of(b"HTTP/1.1 200 OK\r\n" + rest, ended=True)
    with pytest.raises(MessageCutShort):
        reader.read_response("GET")
        reader.read_body()


@pytest.mark.parametrize(
    "header",
    [
        (b"a", b"secret\r\nb: c"),
        (b"a", b" secret"),
        (b"a b", b"secret"),
        (b"content-length", b"secret"),
        (b"transfer-encoding", b"secret"),
    ],
)
def test_a_bad_header_is_neither_written_nor_repeated(header):
    request = reader_of(b"GET / HTTP/1.1\r\nHost: a\r\n\r\n").read_request()
    for write in (
        lambda: write_request(b"GET", b"/", [HOST, header]),
        lambda: write_response(200, [header], request),
    ):
        with pytest.raises(InvalidMessage) as refusal:
            write()
        assert "secret" not in str(refusal.value)


def test_a_body_must_be_as_long_as_its_header_says():
    _, body = write_request(b"PUT", b"/", [HOST, (b"Content-Length", b"3")])
    assert body.write(b"ab") == [b"ab"]
    with pytest.raises(InvalidMessage, match="longer"):
        body.write(b"cd")
    with pytest.raises(InvalidMessage, match="shorter"):
        body.end()


@pytest.mark.parametrize(
    ("version", "sent", "keeps_alive"),
    [
        (b"1.1", b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n2\r\nok\r\n0\r\n\r\n", True),
        (b"1.0", b"HTTP/1.1 200 OK\r\nconnection: close\r\n\r\nok", False),
    ],
)
def test_a_response_of_unknown_length_is_framed_as_its_caller_can_read(version, sent, keeps_alive):
    request = reader_of(b"GET / HTTP/%b\r\nHost: a\r\n\r\n" % version).read_request()
    head, body, allows_another = write_response(200, [], request)
    assert (b"".join([head, *body.write(b"ok"), *body.end()]), allows_another) == (sent, keeps_alive)
