"""The limit on the depth of a peer's JSON. The parser's own differs between Pythons, and is far higher."""

DEPTH_MAX = 32


def is_shallow(value: object) -> bool:
    """Whether a JSON value is nested no more than `DEPTH_MAX` deep. It does not recurse."""
    level = [value]
    for _ in range(DEPTH_MAX + 1):
        # By id, so that a container which occurs many times is looked at once.
        containers = {id(one): one for one in level if isinstance(one, dict | list | tuple)}
        if not containers:
            return True
        level = []
        for container in containers.values():
            level.extend(container.values() if isinstance(container, dict) else container)
    return False
