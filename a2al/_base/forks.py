"""Keeping a forked child away from its parent's nodes.

A child has a copy of every object and shares every descriptor. It may go on to run the parent's event loop,
if only to exit. So its sockets are replaced by ones that lead nowhere, and whatever else could reach the
network or the disk first checks its `OwningProcess`.
"""

import asyncio
import os
import select
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from anyio import TypedAttributeProvider
from anyio.abc import SocketAttribute

from a2al._base.errors import NodeClosed

FORKED = (
    "This process is a forked child, and the node belongs to its parent. "
    "Open a new node here, with a data folder of its own, or with `shared=True` in both processes."
)


class _HasDescriptor(Protocol):
    """Anything that has a file descriptor."""

    def fileno(self) -> int: ...


Resource = TypeVar("Resource", bound=socket.socket | TypedAttributeProvider)

_current_pid = os.getpid()
_sockets: WeakSet[socket.socket] = WeakSet()
_stream_sockets: WeakKeyDictionary[TypedAttributeProvider, _HasDescriptor] = WeakKeyDictionary()
_loops: set["EventLoopHandle"] = set()


class OwningProcess:
    """The process in which something was made, and which alone may use it."""

    def __init__(self) -> None:
        self._pid = _current_pid

    @property
    def is_another(self) -> bool:
        """Whether that is not this process, but one that this was forked from."""
        return self._pid != _current_pid

    def check(self) -> None:
        """Raise `NodeClosed` in a forked child."""
        if self.is_another:
            raise NodeClosed(FORKED)


def not_inherited(resource: Resource) -> Resource:
    """Return a socket or an anyio stream, which a forked child will not hold open."""
    if isinstance(resource, socket.socket):
        _sockets.add(resource)
    elif raw := resource.extra(SocketAttribute.raw_socket, None):
        _stream_sockets[resource] = raw
    return resource


class EventLoopHandle:
    """The event loop that a node runs on. Neither asyncio nor trio has a public way to what is done here."""

    def __init__(self) -> None:
        self._process = OwningProcess()
        self._asyncio: Any = None
        self._trio: Any = None
        try:
            self._asyncio = asyncio.get_running_loop()
        except RuntimeError:
            with suppress(KeyError, AttributeError):
                self._trio = sys.modules["trio._core._run"].GLOBAL_RUN_CONTEXT.runner

    @contextmanager
    def not_inherited(self) -> Iterator[None]:
        """A child that is forked in this block does not share the loop's descriptors."""
        _loops.add(self)
        try:
            yield
        finally:
            _loops.discard(self)

    def resume_in_child(self) -> None:
        """asyncio forgets its running loop at a fork. A child needs it in order to leave the node's block."""
        if self._process.is_another and self._asyncio:
            asyncio._set_running_loop(self._asyncio)

    def _separate(self) -> None:
        """Give the loop a new epoll object, and a new pair of sockets for threads to wake it by.

        With the old ones, a child's trio would take the parent's events. A child's asyncio, as it closed,
        would unregister the pair, and the store's thread could no longer wake the parent.
        """
        try:
            if loop := self._asyncio:
                poller = loop._selector._selector
                reader = loop._ssock
                writer = loop._csock
            else:
                wakeup = self._trio.entry_queue.wakeup
                poller = self._trio.io_manager._epoll
                reader = wakeup.wakeup_sock
                writer = wakeup.write_sock
        except AttributeError:  # another kind of loop, such as uvloop
            return
        if sys.platform == "linux" and isinstance(poller, select.epoll):
            new_reader, new_writer = socket.socketpair()
            with select.epoll() as new_poller, new_reader, new_writer:
                new_writer.send(b"\0")  # for the calls that threads had made already
                _replace(reader, new_reader)
                _replace(writer, new_writer)
                _replace(poller, new_poller)
            poller.register(reader, select.EPOLLIN)


def _replace(old: _HasDescriptor, new: _HasDescriptor) -> None:
    """Make `old` lead where `new` does. It keeps its number, since its owner may yet use or close it."""
    if old.fileno() >= 0:
        os.set_blocking(new.fileno(), False)
        os.dup2(new.fileno(), old.fileno(), inheritable=False)


def _separate_child() -> None:
    global _current_pid
    _current_pid = os.getpid()
    if sockets := [*_sockets, *_stream_sockets.values()]:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as unconnected:
            for one in sockets:
                _replace(one, unconnected)
    for loop in _loops:
        loop._separate()
    _loops.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_separate_child)
