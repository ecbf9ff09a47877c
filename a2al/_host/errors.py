"""A failed call is a `Refusal`, which gives its reason both in a2ald's words and in ours."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import httpx2

import a2al

ErrorTable = Mapping[type[BaseException], tuple[int, str]]
"""The status and the `error` that a2ald gives for a kind of error. With no text, ours is given."""

# The first match wins, so a class comes before its base classes.
_DEFAULT_ERRORS: ErrorTable = {
    a2al.InvalidAID: (400, "bad aid"),
    a2al.PeerNotFound: (502, "resolve failed"),
    a2al.PeerUnreachable: (502, "connect failed"),
    a2al.AccessDenied: (403, "access denied"),
    a2al.NotServing: (503, "no inbound"),
    a2al.NotAContact: (409, ""),
    a2al.NotAMember: (404, ""),
    a2al.AlreadyServing: (409, ""),
    a2al.TooLarge: (400, ""),
    a2al.NodeClosed: (404, "not found"),
    a2al.StorageFailed: (500, "persist"),
    TimeoutError: (502, "deadline exceeded"),
    httpx2.TimeoutException: (502, "deadline exceeded"),
    httpx2.LocalProtocolError: (400, ""),
    httpx2.InvalidURL: (400, ""),
    httpx2.HTTPError: (502, ""),
    OSError: (400, ""),
    ValueError: (400, ""),
    LookupError: (404, ""),
    a2al.A2ALError: (502, ""),
}


class Refusal(Exception):
    """A call that failed, with the HTTP status and the JSON body to answer it with.

    `error` is what a2ald would say, `code` is stable, and `detail` says what to do.
    """

    def __init__(self, status: int, error: str, detail: str = "", *, code: str = "", **facts: Any) -> None:
        super().__init__(f"{error}: {detail}" if detail and detail != error else error)
        self.status = status
        self.body = {
            "error": error,
            "code": code or re.sub(r"\W+", "_", error),
            "detail": detail or error,
            **facts,
        }


class BadCall(Refusal):
    """A refusal of the call itself: there is no such tool, or it does not take those arguments."""


@contextmanager
def as_refusals(errors: ErrorTable) -> Iterator[None]:
    """Turn the errors that the library documents into a `Refusal`. `errors` overrides the defaults."""
    try:
        yield
    except (KeyError, IndexError):
        raise  # these are bugs, since the library raises only the bare LookupError
    except tuple(_DEFAULT_ERRORS) as raised:
        is_wrapped = isinstance(raised, httpx2.HTTPError) and isinstance(raised.__cause__, a2al.A2ALError)
        error = raised.__cause__ if is_wrapped else raised
        status, text = next(
            answer for kind, answer in [*errors.items(), *_DEFAULT_ERRORS.items()] if isinstance(error, kind)
        )
        facts = {"size": error.size, "limit": error.limit} if isinstance(error, a2al.TooLarge) else {}
        code = _snake_case(type(error).__name__)
        raise Refusal(status, text or str(error), str(error), code=code, **facts) from raised


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
