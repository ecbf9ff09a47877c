"""How a blocking class takes its signatures, docstrings and behaviour from an async one."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar, get_args, get_origin, overload

from a2al.blocking._portal import Portal

P = ParamSpec("P")
R = TypeVar("R")
Inner = TypeVar("Inner")

# What an async docstring says, and what the blocking one says in its place.
WORDING = {
    "async with": "with",
    "async for": "for",
    "An anyio byte stream": "A byte stream",
    "an ASGI app": "an ASGI or WSGI app",
    "the async methods": "the methods",
    "An async function that takes a `Message`.": "A function that takes a `Message`, on a thread of its own.",
    "until this is cancelled or": "until this is interrupted or",
    "a handler is cancelled, or None for no limit.": (
        "an attempt has failed, or None for no limit. A thread\n"
        "                cannot be stopped, so the handler runs on, outside `concurrency`."
    ),
    "Another task is": "Another thread is",
    "in a task of its own": "on a thread of its own",
}


class SyncWrapper(Generic[Inner]):
    """The base of every blocking class: an object of the async class `Inner`, and the portal to its loop.

    A subclass gets the docstrings of `Inner`, so `help` shows the full text and not its own one line.
    It also gets a read-only property for each name that it annotates.
    """

    def __init__(self, portal: Portal, inner: Inner) -> None:
        self._portal = portal
        self._inner = inner

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        [original] = get_args(vars(cls)["__orig_bases__"][0])
        for name, kind in inspect.get_annotations(cls).items():
            setattr(cls, name, _forward(name, kind))
        cls.__doc__ = _reworded(original)
        for name, member in vars(cls).items():
            if not name.startswith("_") and not member.__doc__:
                member.__doc__ = _reworded(getattr(original, name, None))

    def __repr__(self) -> str:
        return repr(self._inner)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SyncWrapper) and bool(self._inner == other._inner)

    def __hash__(self) -> int:
        return hash(self._inner)

    async def _undo(self) -> None:
        """Undo the call that returned this, since an interrupt has kept it from its caller."""


@overload
def sync_method(method: Callable[Concatenate[Any, P], Awaitable[R]]) -> Callable[Concatenate[Any, P], R]: ...
@overload
def sync_method(
    method: Callable[Concatenate[Any, P], Awaitable[object]], returns: type[R]
) -> Callable[Concatenate[Any, P], R]: ...
def sync_method(method: Callable[..., Awaitable[object]], returns: Any = None) -> Callable[..., object]:
    """The blocking form of an async method. `returns` is the wrapper for its result, or a list of that."""

    def blocking(self: SyncWrapper[Any], /, *args: object, **options: object) -> object:
        async def work() -> object:
            return _wrap(returns, self._portal, await getattr(self._inner, name)(*args, **options))

        return self._portal.call(work, undo)

    blocking.__name__ = name = method.__name__  # by name, since a shared node's objects are of subclasses
    blocking.__qualname__ = method.__qualname__
    _copy_signature(blocking, method, returns or inspect.signature(method).return_annotation)
    return blocking


def parameters_of(
    original: Callable[Concatenate[Any, P], object],
) -> Callable[[Callable[..., R]], Callable[Concatenate[Any, P], R]]:
    """Give a method that passes its arguments on the parameters of the one that gets them."""

    def decorate(method: Callable[..., R]) -> Callable[Concatenate[Any, P], R]:
        _copy_signature(method, original, inspect.signature(method).return_annotation)
        return method

    return decorate


async def undo(result: object) -> None:
    """Undo a call whose result an interrupt has kept from its caller, if that result holds anything."""
    if isinstance(result, SyncWrapper):
        await result._undo()


def _wrap(kind: Any, portal: Portal, value: Any) -> object:
    if get_origin(kind) is list:
        return [_wrap(get_args(kind)[0], portal, item) for item in value]
    if inspect.isclass(kind) and issubclass(kind, SyncWrapper):
        return kind(portal, value)
    return value


def _forward(name: str, kind: object) -> property:
    return property(lambda self: _wrap(kind, self._portal, getattr(self._inner, name)))


def _copy_signature(method: Any, original: Callable[..., object], returns: object) -> None:
    method.__signature__ = inspect.signature(original).replace(return_annotation=returns)
    method.__annotations__ = {**inspect.get_annotations(original), "return": returns}


def _reworded(original: object) -> str | None:
    doc = "" if original is None else original.__doc__ or ""
    for old, new in WORDING.items():
        doc = doc.replace(old, new)
    return doc or None
