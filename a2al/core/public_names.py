"""Giving public classes and functions the names under which users import them."""

import inspect
import sys


def set_public_module(package: str) -> None:
    """Make everything in a package's `__all__` say that it is from that package.

    A traceback then says `a2al.PeerNotFound`, and a pickle goes on loading after the class has moved to
    another file. What several packages export belongs to the one nearest the top.
    """
    namespace = vars(sys.modules[package])
    for name in namespace["__all__"]:
        value = namespace[name]
        has_module = inspect.isclass(value) or inspect.isfunction(value)
        if not has_module or not value.__module__.startswith("a2al."):
            continue
        if inspect.isclass(value):
            _unquote_annotations(value, namespace | vars(sys.modules[value.__module__]))
        if value.__module__.count(".") > package.count("."):
            value.__module__ = package


def _unquote_annotations(kind: type, names: dict[str, object]) -> None:
    """Put the classes in the place of a class's quoted annotations, such as `"Connection"`.

    `typing.get_type_hints` would look for them in the class's `__module__`, where they may not be.
    """
    for field, annotation in inspect.get_annotations(kind).items():
        if isinstance(annotation, str) and annotation in names:
            kind.__annotations__[field] = names[annotation]
