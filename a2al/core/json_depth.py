"""The limits on how deeply JSON from a peer or a file may be nested.

Python's parser must not be left to find the depth. On Python 3.11 it recurses as far as the program's
recursion limit allows, and `import eth_account` raises that limit until the stack overflows first.
"""

import json
import re
from itertools import accumulate
from typing import Any

PARSED_DEPTH_MAX = 200  # of any JSON, as in pydantic's parser
DEPTH_MAX = 32  # of a document that is signed, stored or shown

_NOT_BRACKETS = re.compile(r"[^\[\]{}]+")
_DEPTH_CHANGE = {"[": 1, "{": 1, "]": -1, "}": -1}


class NestedTooDeeply(ValueError):
    """Some JSON is nested more than `PARSED_DEPTH_MAX` deep."""


def parse_json(data: str | bytes | bytearray, **options: Any) -> Any:
    """Do as `json.loads` does, but raise `NestedTooDeeply` before parsing what is nested too deeply."""
    check_depth(data)
    return json.loads(data, **options)


def check_depth(data: str | bytes | bytearray) -> None:
    """Raise `NestedTooDeeply` if `json.loads` would go deeper than `PARSED_DEPTH_MAX` into this data."""
    text = data if isinstance(data, str) else data.decode(json.detect_encoding(data), "replace")
    if text.count("[") + text.count("{") <= PARSED_DEPTH_MAX:
        return
    # With escaped backslashes and quotes gone, each quote that is left opens or closes a string.
    unescaped = text.replace("\\\\", "").replace('\\"', "")
    outside_strings = "".join(unescaped.split('"')[::2])
    brackets = _NOT_BRACKETS.sub("", outside_strings)
    depths = accumulate(_DEPTH_CHANGE[bracket] for bracket in brackets)
    if any(depth > PARSED_DEPTH_MAX for depth in depths):
        raise NestedTooDeeply(f"it is nested more than {PARSED_DEPTH_MAX} deep")


def is_shallow(value: object, depth_max: int = DEPTH_MAX) -> bool:
    """Whether a JSON value is nested no more than `depth_max` deep. It does not recurse."""
    level = [value]
    for _ in range(depth_max + 1):
        # By id, so that a container which occurs many times is looked at once.
        containers = {id(one): one for one in level if isinstance(one, dict | list | tuple)}
        if not containers:
            return True
        level = []
        for container in containers.values():
            level.extend(container.values() if isinstance(container, dict) else container)
    return False
