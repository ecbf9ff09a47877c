"""Adding to FastAPI's table of encoders, whether FastAPI is imported before this library or after it.

That table says how to encode what a route with no annotation returns. An object that is not in it can become
only a JSON object, so no method could make FastAPI write an AID as text.
"""

import sys
from collections.abc import Callable, Mapping
from typing import Any

Encoder = Callable[[Any], object]


def register(encoders: Mapping[type, Encoder]) -> None:
    """Have FastAPI encode these classes so, unless the program says otherwise. It does not import FastAPI."""
    _WATCHER.encoders = {**_WATCHER.encoders, **encoders}
    if not _WATCHER.fill_table() and _WATCHER not in sys.meta_path:
        sys.meta_path.insert(0, _WATCHER)


class _ImportWatcher:
    """An entry of `sys.meta_path` that finds no module, and only notices that FastAPI is being imported.

    `import fastapi` goes on to more of its modules after the one with the table. The watcher then stays in
    place, since to remove an entry during an import would make that import skip the next one.
    """

    def __init__(self) -> None:
        self.encoders: dict[type, Encoder] = {}

    def find_spec(self, fullname: str, path: object = None, target: object = None) -> None:
        if fullname.startswith("fastapi."):
            self.fill_table()

    def fill_table(self) -> bool:
        """Add the encoders to FastAPI's table, and say whether that exists yet."""
        module = sys.modules.get("fastapi.encoders")
        table = getattr(module, "ENCODERS_BY_TYPE", None)
        if table is None:
            return False
        # FastAPI finds subclasses, such as a shared node's proxies, in a second table.
        with_subclasses = getattr(module, "encoders_by_class_tuples", {})
        for kind, encoder in self.encoders.items():
            if kind not in table:
                table[kind] = encoder
                with_subclasses[encoder] = (*with_subclasses.get(encoder, ()), kind)
        return True


_WATCHER = _ImportWatcher()
