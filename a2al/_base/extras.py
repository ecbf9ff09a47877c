"""Telling a user which optional dependencies to install."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needing_extra(name: str) -> Iterator[None]:
    """Have an import that fails in this block name the extra that would provide it."""
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"Install it with: pip install 'a2al-node[{name}]'"
        raise ModuleNotFoundError(
            f"This needs the {name} extra, and {error.name} is missing. {advice}"
        ) from error
