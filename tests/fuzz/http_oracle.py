"""Our HTTP reader must find the same messages however its input is cut, and none that h11 reads otherwise."""

import re

import h11

from a2al.core.http.heads import TOKEN, BadMessage
from a2al.core.http.reading import MessageReader


def read_messages(pieces, *, are_requests):
    """List each whole message as its first line's parts, its headers and its body, up to any fault."""
    reader, pieces, messages = MessageReader(), iter([*pieces, b""]), []
    try:
        while True:
            while not (head := reader.read_request() if are_requests else reader.read_response("GET")):
                if reader.has_ended:
                    return messages
                reader.feed(next(pieces))
            body = b""
            while not reader.is_whole:
                body += (piece := reader.read_body())
                if not piece and not reader.is_whole:
                    reader.feed(next(pieces))
            first = (head.method, head.target) if are_requests else head.status
            messages.append((first, [(name.lower(), value) for name, value in head.headers], body))
    except BadMessage:
        return messages


def first_by_h11(data, *, is_request):
    parser = h11.Connection(h11.SERVER if is_request else h11.CLIENT)
    if not is_request:
        parser.send(h11.Request(method="GET", target="/", headers=[("Host", "a")]))
    parser.receive_data(data)
    parser.receive_data(b"")
    try:
        head, body = parser.next_event(), b""
        if not isinstance(head, h11.Request | h11.Response):
            return None
        while isinstance(event := parser.next_event(), h11.Data):
            body += event.data
    except h11.RemoteProtocolError:
        return None
    first = (head.method, head.target) if is_request else head.status_code
    return first, list(head.headers), body


def check_against_h11(data):
    if not data:
        return
    is_request = not data.startswith(b"HTTP/")
    whole = read_messages([data], are_requests=is_request)
    step = 1 + len(data) // 200
    pieces = [data[start : start + step] for start in range(0, len(data), step)]
    assert read_messages(pieces, are_requests=is_request) == whole
    if not whole:
        return
    first, headers, body = whole[0]
    assert all(re.fullmatch(TOKEN, name) for name, _ in headers)
    if theirs := first_by_h11(data, is_request=is_request):
        assert (first, dict(headers).keys(), body) == (theirs[0], dict(theirs[1]).keys(), theirs[2])
