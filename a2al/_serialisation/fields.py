"""A value's public fields, in a form that JSON or MessagePack can hold."""

import base64
import math
from typing import Any

import attrs
import cbor2

_INT_MIN = -(2**63)  # of MessagePack. CBOR's is lower


def public_fields(kind: type) -> "list[attrs.Attribute[Any]]":
    """Give the fields of an attrs class that are serialised."""
    return [field for field in attrs.fields(kind) if not field.name.startswith("_")]


def portable_fields(value: object, *, for_json: bool) -> dict[str, object]:
    """Give a value's public fields by name. The AIDs and values inside it are left for the serialiser."""
    return {one.name: _portable(getattr(value, one.name), for_json) for one in public_fields(type(value))}


def _portable(value: object, for_json: bool) -> object:
    """Replace what the format cannot hold. A peer's `meta` may have anything that CBOR can."""
    if value is cbor2.undefined or isinstance(value, cbor2.CBORSimpleValue):
        return None
    match value:
        case dict():
            return {str(key): _portable(item, for_json) for key, item in value.items()}
        case list():
            return [_portable(item, for_json) for item in value]
        case tuple():
            return tuple(_portable(item, for_json) for item in value)
        case int() if value < _INT_MIN:
            return float(value)
        case bytes() if for_json:
            return base64.b64encode(value).decode()
        case float() if for_json and not math.isfinite(value):
            return None
    return value
