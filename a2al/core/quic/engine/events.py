"""The events that the engine reports, translated from qh3's tuples."""

from typing import NamedTuple


class Received(NamedTuple):
    """Bytes have arrived on the stream. `fin` says that they are its last."""

    stream: int
    data: bytes
    fin: bool


class Reset(NamedTuple):
    """The peer will send no more on the stream."""

    stream: int
    code: int


class Stopped(NamedTuple):
    """The peer will read no more of the stream."""

    stream: int
    code: int


class Finished(NamedTuple):
    """Both directions are over, and the engine has forgotten the stream."""

    stream: int


class ConnectionIdChanged(NamedTuple):
    """Datagrams with this connection id are ours from now on, or no longer are."""

    connection_id: bytes
    ours: bool


StreamEvent = Received | Reset | Stopped | Finished
