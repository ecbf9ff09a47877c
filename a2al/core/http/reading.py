"""Reading the HTTP/1.1 messages that come on one stream.

httptools parses the headers and the chunks. The first line is read here, because httptools knows only a fixed
list of methods. So is a body of known length, which needs no parser and so is never copied.
"""

import re

import httptools

from a2al.core.http.heads import TOKEN, BadMessage, Headers, MessageCutShort, RequestHead, ResponseHead

HEAD_BYTES_MAX = 65_536  # and as much for what lies between two chunks, or after the last

_REQUEST_LINE = re.compile(rb"(%b) ([!-~]+) HTTP/([0-9]\.[0-9])\r?\n" % TOKEN)
_STATUS_LINE = re.compile(rb"HTTP/([0-9]\.[0-9]) ([1-9][0-9]{2})(?: ([^\r\n]*))?\r?\n")
_is_token = re.compile(TOKEN).fullmatch
_LENGTH_LINE = re.compile(rb"^content-length:([^\r\n]*)\r?\n", re.IGNORECASE | re.MULTILINE)
_END_OF_HEAD = re.compile(rb"\n\r?\n")
_FORBIDDEN = re.compile(rb"[\0\v\f]")
_ANY_FIRST_LINE = b"HTTP/1.1 200 OK\r\n"  # after which httptools expects whatever body the headers describe
_END_OF_CHUNKS = b"\n\r\n"


class _Parsed:
    """What httptools has found in one message. It calls these methods."""

    def __init__(self) -> None:
        self.headers: Headers = []
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.is_whole = False

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value.rstrip(b" \t")))

    def on_message_complete(self) -> None:
        self.is_whole = True


class MessageReader:
    """Reads one message after another: first its head, and then its body until `is_whole`.

    A method that lacks the bytes to go on returns nothing. `feed` it, and call it again. Each raises
    `BadMessage` for what is not HTTP, and after that the reader is of no further use.

    Attributes:
        unread: The bytes that have been fed and not yet used.
        has_ended: Whether the stream has ended.
        is_whole: Whether all the body of the latest message has been read.
    """

    _parser: httptools.HttpResponseParser
    _parsed: _Parsed

    def __init__(self) -> None:
        self.unread = b""
        self.has_ended = False
        self.is_whole = True
        self._searched = 0  # how much of `unread` has no end of a head in it
        self._is_chunked = False
        self._left: int | None = 0  # of the body, or None if it lasts until the stream ends
        self._framing_bytes = 0  # since the last byte of a chunk's content

    def feed(self, data: bytes) -> None:
        """Take bytes from the stream, or none for its end."""
        self.unread += data
        self.has_ended = not data

    def read_request(self) -> RequestHead | None:
        """Read a request's head. At a clean end of the stream there is none, and never will be."""
        if not self.unread or (head := self._take_head()) is None:
            return None
        line = _REQUEST_LINE.match(head)
        if line is None:
            raise BadMessage("the request's first line is malformed")
        method, target, version = line.groups()
        headers, values = self._read_headers(head[line.end() :], length_default=0)
        headers = [(name.lower(), value) for name, value in headers]
        hosts = [name for name, _ in headers].count(b"host")
        if hosts > 1 or (hosts == 0 and version == b"1.1"):
            raise BadMessage("a request has one Host header")
        return RequestHead(method, target, version, headers, values)

    def read_response(self, method: str) -> ResponseHead | None:
        """Read the head of a response, final or interim, to a request with this method."""
        if (head := self._take_head()) is None:
            return None
        line = _STATUS_LINE.match(head)
        if line is None:
            raise BadMessage("the response's first line is malformed")
        version, digits, reason = line.groups(b"")
        status = int(digits)
        headers, values = self._read_headers(head[line.end() :], length_default=None)
        if status < 200 or status in (204, 304) or method == "HEAD" or (method == "CONNECT" and status < 300):
            self.is_whole = True
        return ResponseHead(status, reason, version, headers, values)

    def read_body(self) -> bytes:
        """Take what has come of the body, which may be nothing."""
        if self.is_whole:
            return b""
        if self._is_chunked:
            data = self._read_chunks()
        elif self._left is None:
            data, self.unread = self.unread, b""
            self.is_whole = self.has_ended
        else:
            data, self.unread = self.unread[: self._left], self.unread[self._left :]
            self._left -= len(data)
            self.is_whole = not self._left
        if self.has_ended and not data and not self.is_whole:
            raise MessageCutShort("the stream ended before the body did")
        return data

    def _take_head(self) -> bytes | None:
        unread = self.unread
        if unread and unread[0] <= ord(" "):  # such as TLS, which would wait for an answer
            raise BadMessage("the first line is malformed")
        end = _END_OF_HEAD.search(unread, self._searched, HEAD_BYTES_MAX)
        if end is None:
            if len(unread) >= HEAD_BYTES_MAX:
                raise BadMessage("the head is too long", 431)
            if self.has_ended:
                raise MessageCutShort("the stream ended before the head did")
            self._searched = max(0, len(unread) - 2)
            return None
        self._searched = 0
        head, self.unread = unread[: end.end()], unread[end.end() :]
        if _FORBIDDEN.search(head):
            raise BadMessage("the head has a control character")
        return head

    def _read_headers(self, lines: bytes, length_default: int | None) -> tuple[Headers, dict[bytes, bytes]]:
        """Parse the headers, and learn from them where the body ends."""
        self._parsed = parsed = _Parsed()
        self._parser = httptools.HttpResponseParser(parsed)
        self._set_lenient(True)
        self._parse(_ANY_FIRST_LINE + _with_one_length(lines))
        headers, parsed.headers = parsed.headers, []  # so that no trailer is taken for a header
        values = {name.lower(): value for name, value in headers}
        if lines.startswith((b" ", b"\t")) or not all(map(_is_token, values)):  # which leniency lets through
            raise BadMessage("a header's name is not a single word")
        if len(values) < len(headers):
            values = _join_repeated(headers)
        coding = values.get(b"transfer-encoding")
        self._is_chunked = coding is not None
        if coding is None:
            length = values.get(b"content-length")
            self._left = length_default if length is None else _read_length(length)
            self.is_whole = self._left == 0
        elif coding.lower() == b"chunked":
            self._set_lenient(False)
            self.is_whole = False
        else:
            raise BadMessage("the only transfer coding taken is chunked", 501)
        return headers, values

    def _set_lenient(self, is_lenient: bool) -> None:
        """In a head, take what old servers write: bare line feeds, folded lines, and a needless length."""
        self._parser.set_dangerous_leniencies(
            lenient_headers=is_lenient,
            lenient_chunked_length=is_lenient,
            lenient_optional_cr_before_lf=is_lenient,
            lenient_spaces_after_chunk_size=True,
        )

    def _read_chunks(self) -> bytes:
        """Parse up to each place where the body could end, since httptools does not say where it has."""
        unread = self.unread
        parsed = self._parsed
        start = 0
        while start < len(unread) and not parsed.is_whole:
            if start < len(_END_OF_CHUNKS) - 1:  # the ending may have begun in the bytes before these
                end = start + 1
            else:
                found = unread.find(_END_OF_CHUNKS, start - 2)
                end = len(unread) if found < 0 else found + len(_END_OF_CHUNKS)
            piece_count = len(parsed.pieces)
            self._parse(unread[start:end])
            self._framing_bytes += end - start
            if len(parsed.pieces) > piece_count:
                self._framing_bytes = 0
            elif self._framing_bytes > HEAD_BYTES_MAX:
                raise BadMessage("a chunk's extensions or the trailers are too long", 431)
            start = end
        self.unread = unread[start:]
        self.is_whole = parsed.is_whole
        data = b"".join(parsed.pieces)
        parsed.pieces.clear()
        parsed.headers.clear()
        return data

    def _parse(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            raise BadMessage(str(error)) from error


def _with_one_length(lines: bytes) -> bytes:
    """Merge lengths that are repeated and agree, which HTTP allows a recipient to, and httptools does not."""
    lengths = b",".join(_LENGTH_LINE.findall(lines))
    if b"," not in lengths:
        return lines
    distinct = {length.strip() for length in lengths.split(b",")}
    if len(distinct) > 1:
        raise BadMessage("the Content-Length headers disagree")
    return b"Content-Length: %b\r\n%b" % (distinct.pop(), _LENGTH_LINE.sub(b"", lines))


def _join_repeated(headers: Headers) -> dict[bytes, bytes]:
    repeats: dict[bytes, list[bytes]] = {}
    for name, value in headers:
        repeats.setdefault(name.lower(), []).append(value)
    return {name: b",".join(values) for name, values in repeats.items()}


def _read_length(text: bytes) -> int:
    if not text.isdigit() or len(text) > 20:
        raise BadMessage("Content-Length is not a number")
    return int(text)
