"""Paths as users give them, and file names as this system spells them."""

import os
from pathlib import Path

from a2al.core import arguments


def user_path(path: str | os.PathLike[str], name: str) -> Path:
    """The absolute path that the argument `name` gives."""
    return Path(path_text(path, name)).expanduser().absolute()


def path_text(path: str | os.PathLike[str], name: str) -> str:
    """The argument `name`, checked, and as this system spells it."""
    return for_system(arguments.path(path, name))


def for_system(name: str) -> str:
    """A name that the locale cannot spell, as "C" spells only ASCII, goes to the disk in UTF-8."""
    try:
        os.fsencode(name)
    except UnicodeEncodeError:
        return os.fsdecode(name.encode(errors="surrogateescape"))
    return name


def as_text(path: Path) -> str:
    """The reverse of `for_system`, for a path that must be valid Unicode, as in JSON."""
    return str(path).encode(errors="surrogateescape").decode(errors="replace")
