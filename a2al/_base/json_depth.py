"""How deep a peer's JSON may be. The parser's own limit differs between Pythons, and is far higher."""

DEPTH_MAX = 32
_NESTS = dict, list, tuple


def is_shallow(value: object) -> bool:
    level = [value]
    for _ in range(DEPTH_MAX + 1):
        if not (nests := {id(one): one for one in level if isinstance(one, _NESTS)}.values()):
            return True
        level = [inner for one in nests for inner in (one.values() if isinstance(one, dict) else one)]
    return False
