"""Naming the owner's objects so that the name outlasts the owner, and pickling arguments and results."""

import io
import os
import pickle
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from pathlib import Path
from typing import Any, NamedTuple

import attrs

from a2al._runtime.agent import Agent
from a2al._runtime.directory.api import Records
from a2al._runtime.messages.contacts import Contacts
from a2al._runtime.messages.inbox import Inbox, Message
from a2al._runtime.messages.notes_and_chat import Chat, Notes
from a2al._runtime.messages.outbox import Delivery, Outbox
from a2al._runtime.objects.objects import Objects
from a2al._runtime.rooms.room import Room
from a2al._runtime.rooms.rooms import Rooms
from a2al._runtime.service.access import Access
from a2al._runtime.service.client import ServiceClient
from a2al.core import json_bodies
from a2al.core.identity.aid import AID

Function = str | Callable[..., Any]
"""What a call runs on its object: a method, by its name, or a function that takes the object first."""

NESTING_MAX = 8  # of an argument's lists and mappings. No method takes one that is nearly so deep

_PARTS: dict[type, Callable[[Agent], object]] = {
    Agent: lambda agent: agent,
    Access: lambda agent: agent.access,
    Records: lambda agent: agent.records,
    Notes: lambda agent: agent.notes,
    Contacts: lambda agent: agent.contacts,
    Inbox: lambda agent: agent.inbox,
    Rooms: lambda agent: agent.rooms,
    Objects: lambda agent: agent.objects,
    Outbox: lambda agent: agent._services.messaging.outbox,
    ServiceClient: lambda agent: agent._services.client,
}
_PLAIN_TYPES = {str, bytes, int, float, bool, type(None)}


class Reference(NamedTuple):
    """The name of an object: its class, the agent that it belongs to, and which of the agent's it is.

    `key` is a chat's peer, or a room's id, link and title. With no agent, it names something of the node's.
    """

    kind: type
    agent: AID | None = None
    key: Any = None

    async def find_in(self, agent: Agent) -> object:
        if self.kind is Room:
            id, _, _ = self.key
            return await agent.rooms.get(id)
        if self.kind is Chat:
            return agent.chat(self.key)
        return _PARTS[self.kind](agent)


SESSION = Reference(object)
"""The owner's `Session` with the process that makes the call."""


class _CallbackPosition(NamedTuple):
    """What is pickled in place of a function that was passed as an argument."""

    position: int


class _Pickler(pickle.Pickler):
    """A pickler for which `name` says what is to be written in place of an object, if anything."""

    def __init__(self, file: io.BytesIO, name: Callable[[object], object]) -> None:
        super().__init__(file)
        self._name = name

    def persistent_id(self, value: object) -> object:
        return self._name(value)


class _Unpickler(pickle.Unpickler):
    """The counterpart of `_Pickler`, for which `find` gives the object that a name stands for."""

    def __init__(self, payload: bytes, find: Callable[[Any], object]) -> None:
        super().__init__(io.BytesIO(payload))
        self._find = find

    def persistent_load(self, name: object) -> object:
        return self._find(name)


def _dumps(value: object, name: Callable[[object], object]) -> bytes:
    file = io.BytesIO()
    _Pickler(file, name).dump(value)
    return file.getvalue()


def dump_result(result: object, agent: AID | None) -> bytes:
    """Pickle what a call on one of this agent's objects has returned. Such objects become references."""

    def name(value: object) -> Reference | None:
        if type(value) is Agent:
            return Reference(Agent, value.aid)
        if type(value) is Room:
            return Reference(Room, agent, (value.id, value.link, value.title))
        return Reference(type(value), agent) if type(value) in _PARTS else None

    return _dumps(result, name)


def load_result(payload: bytes, make_proxy: Callable[[Reference], object]) -> Any:
    return _Unpickler(payload, make_proxy).load()


def dump_error(error: Exception) -> bytes:
    try:
        return pickle.dumps(error)
    except (pickle.PicklingError, TypeError, AttributeError):
        return pickle.dumps(RuntimeError(f"The call failed in the process that owns the node: {error!r}"))


class Arguments:
    """A call's arguments, in a form that any process of the node can load.

    A user's own classes may not exist there. So each argument becomes the built-in value that the method
    would take it for, and the method does its own checking. A function stays here, in `callbacks`.
    `json` is encoded here, since that conversion would let through a set, and would cut deep nesting short.
    """

    def __init__(self, positional: Iterable[object], named: Mapping[str, object]) -> None:
        if named.get("json", json_bodies.NO_JSON) is not json_bodies.NO_JSON:
            named = {**named, "json": json_bodies.encode(named["json"])}
        self.callbacks: list[Callable[..., object]] = []
        self.positional = [self._plain(value, 0) for value in positional]
        self.named = {name: self._plain(value, 0) for name, value in named.items()}

    def dump(self, function: Function) -> bytes:
        return pickle.dumps((function, self.positional, self.named))

    def _plain(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _PLAIN_TYPES:
            return value
        if any(base.__module__.partition(".")[0] == "a2al" for base in kind.__mro__):
            return value if _is_value(kind) else _Unusable(kind.__name__)
        if isinstance(value, str):
            return str.__str__(value)
        if isinstance(value, bytes | bytearray | memoryview):
            return bytes(value)
        if isinstance(value, int):
            return int(value)
        if isinstance(value, float):
            return float(value)
        if isinstance(value, os.PathLike):
            return Path(os.fsdecode(value))
        if isinstance(value, Mapping) and depth < NESTING_MAX:
            return {
                self._plain(key, NESTING_MAX): self._plain(item, depth + 1) for key, item in value.items()
            }
        if isinstance(value, Iterable) and not isinstance(value, io.IOBase) and depth < NESTING_MAX:
            return [self._plain(item, depth + 1) for item in value]
        if callable(value):
            self.callbacks.append(value)
            return _CallbackPosition(len(self.callbacks) - 1)
        return _Unusable(kind.__name__)


def _is_value(kind: type) -> bool:
    """Whether one of our classes is plain data, and holds no part of a node."""
    is_data = attrs.has(kind) or issubclass(kind, AID | Enum | tuple)
    return is_data and kind not in (Message, Delivery)


class _Unusable:
    """What is pickled in place of a value that no method takes. It loads with the same class name."""

    def __init__(self, class_name: str) -> None:
        self._class_name = class_name

    def __reduce__(self) -> tuple[Callable[[str], object], tuple[str]]:
        return _object_named, (self._class_name,)


def _object_named(class_name: str) -> object:
    return type(class_name, (), {})()


def load_call(
    payload: bytes, callback_at: Callable[[int], object]
) -> tuple[Function, list[object], dict[str, object]]:
    """Give a call's function and arguments. `callback_at` makes the stand-in for one of its callbacks."""

    def restored(value: object) -> object:
        return callback_at(value.position) if type(value) is _CallbackPosition else value

    function, positional, named = pickle.loads(payload)
    return function, list(map(restored, positional)), {name: restored(value) for name, value in named.items()}
