"""Choosing the public classes that are values, and giving them the hooks that other libraries look for."""

import sys
from collections.abc import Callable, Collection
from enum import Enum
from functools import partial
from types import UnionType
from typing import Any, NoReturn, Protocol, get_args, is_typeddict

import attrs

from a2al._serialisation import fastapi_encoders
from a2al._serialisation.fields import portable_fields
from a2al.core.identity.aid import AID


def allow_serialisation(package: str, *, despite_hidden_fields: Collection[type]) -> None:
    """Let the values in a package's `__all__` be serialised, and none of its other classes.

    A value is an AID, or an attrs class whose fields are all public and shown by `repr`. A hidden field may
    be a secret or a part of a node. Enums need nothing, since all three libraries know them.

    Args:
        package: The package's name.
        despite_hidden_fields: Further values, none of whose public fields is a secret.
    """
    encoders: dict[type, fastapi_encoders.Encoder] = {}
    unions = [one for one in _public(package) if isinstance(one, UnionType)]
    for kind in _public_classes(package):
        if kind is AID or kind in despite_hidden_fields or _shows_every_field(kind):
            _add_hooks(kind, is_tagged=any(kind in get_args(union) for union in unions))
            encoders[kind] = _as_json
        else:
            encoders[kind] = _refuse
    fastapi_encoders.register(encoders)


def refuse_serialisation(package: str) -> None:
    """Have FastAPI refuse a package's public classes, as pydantic and LangGraph do by themselves.

    It would otherwise send whatever it finds by iterating over an object, or among its private attributes.
    """
    fastapi_encoders.register(dict.fromkeys(_public_classes(package), _refuse))


def _public(package: str) -> list[object]:
    module = sys.modules[package]
    return [getattr(module, name) for name in module.__all__]


def _public_classes(package: str) -> list[type]:
    """The classes that `set_public_module` has given to this package, but for its enums and errors."""
    classes = [one for one in _public(package) if isinstance(one, type) and one.__module__ == package]
    return [kind for kind in classes if _has_instances(kind) and not issubclass(kind, Enum | Exception)]


def _has_instances(kind: type) -> bool:
    """FastAPI tries each class on any object with `isinstance`, which raises for one that is only a type."""
    return Protocol not in kind.__bases__ and not is_typeddict(kind)


def _shows_every_field(kind: type) -> bool:
    return attrs.has(kind) and all(one.repr and not one.name.startswith("_") for one in attrs.fields(kind))


def _add_hooks(kind: Any, *, is_tagged: bool) -> None:
    def core_schema(_source: object, handler: Any) -> object:
        from a2al._serialisation.pydantic_schemas import core_schema

        return core_schema(kind, handler, is_tagged=is_tagged)

    # pydantic reads the first for an annotation, and the second for an object that it meets under `Any`.
    kind.__get_pydantic_core_schema__ = staticmethod(core_schema)
    kind.__pydantic_serializer__ = property(_pydantic_serializer)
    # LangGraph stores whatever has this method of named tuples, and reads it back as `kind(**fields)`.
    kind._asdict = property(_asdict_method)


def _pydantic_serializer(value: object) -> Any:
    if "pydantic_core" not in sys.modules:  # so this is a debugger or the like, and pydantic may be absent
        raise AttributeError("__pydantic_serializer__")
    from a2al._serialisation.pydantic_schemas import serializer

    kind: type = type(value)
    return serializer(kind)


def _asdict_method(value: object) -> Callable[[], dict[str, object]]:
    """Offer it only beside LangGraph. simplejson would use it too, in place of the program's `default`."""
    if "langgraph" not in sys.modules:
        raise AttributeError("_asdict")
    return partial(_constructor_arguments, value)


def _constructor_arguments(value: object) -> dict[str, object]:
    if isinstance(value, AID):
        return {"value": str(value)}
    return portable_fields(value, for_json=False)


def _as_json(value: object) -> object:
    return _pydantic_serializer(value).to_python(value, mode="json")


def _refuse(value: object) -> NoReturn:
    kind = type(value)
    raise TypeError(
        f"{kind.__module__}.{kind.__name__} is not serialised, since it may hold a secret or a part of a "
        "running node. Return those of its fields that you need."
    )
