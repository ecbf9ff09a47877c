"""Giving public classes and functions the names under which users import them."""

import inspect
import sys
from contextlib import suppress


def set_public_module(package: str) -> None:
    """Make everything in a package's `__all__` say that it is from that package.

    A traceback then says `a2al.PeerNotFound`, and a pickle goes on loading after the class has moved to
    another file. What several packages export belongs to the one nearest the top.
    """
    namespace = vars(sys.modules[package])
    for name in namespace["__all__"]:
        value = namespace[name]
        is_ours = (inspect.isclass(value) or inspect.isfunction(value)) and value.__module__.startswith(
            "a2al."
        )
        if is_ours and value.__module__.count(".") > package.count("."):
            if inspect.isclass(value):
                _resolve_annotations(value)
            value.__module__ = package


def _resolve_annotations(cls: type) -> None:
    """Evaluate a class's quoted annotations now. Later they would be looked up in the wrong module."""
    if any(isinstance(hint, str) for hint in inspect.get_annotations(cls).values()):
        with suppress(NameError):  # a name that is imported only for type checkers
            cls.__annotations__ = inspect.get_annotations(cls, eval_str=True)
