"""This module reads the agents in an a2ald data folder. Nothing there is written, and no error shows a key.

It is apart from `importing` because pydantic is slow to import.
"""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

import click
from pydantic import AfterValidator, BaseModel, ValidationError, model_validator

from a2al import AID, InvalidIdentity
from a2al._runtime.keys import keys_admin

FILE_NAME = "agents.json"

_Aid = Annotated[str, AfterValidator(lambda text: text and str(AID(text)))]


class _Part(BaseModel):
    """The base of every object in a2ald's files."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        """Drop null fields, since a2ald may write an empty list as null."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class AllowRule(_Part):
    """A rule on an allow list, for an AID or else for a secret."""

    aid: _Aid = ""
    secret: str = ""


class DenyRule(_Part):
    """A rule on a deny list."""

    aid: _Aid


class SavedRules(_Part):
    """An agent's access rules, as a2ald saves them."""

    default: Literal["public", "deny"]
    allow: list[AllowRule] = []
    deny: list[DenyRule] = []

    @property
    def secrets(self) -> list[str]:
        return [one.secret for one in self.allow if one.secret and not one.aid]

    @property
    def without_secrets(self) -> dict[str, object]:
        """The rules in the form that the host takes."""
        return {
            "default": self.default,
            "allow": [one.aid for one in self.allow if one.aid],
            "deny": [one.aid for one in self.deny if one.aid],
        }


class SavedListing(_Part):
    """One of an agent's listings. `topic` is its capability."""

    topic: str
    name: str = ""
    brief: str = ""
    protocols: list[str] = []
    tags: list[str] = []
    meta: dict[str, Any] | None = None


class A2aldAgent(_Part):
    """One agent in agents.json."""

    aid: _Aid
    op_private_key_hex: str
    delegation_proof_hex: str
    service_tcp: str = ""
    services: list[SavedListing] = []
    topics: list[str] = []  # an old file has these in place of `services`, which would otherwise be lost
    profile: dict[str, Any] = {}
    acl: SavedRules = SavedRules(default="public")

    @property
    def keys(self) -> dict[str, str]:
        return {
            "aid": self.aid,
            "operational_private_key_hex": self.op_private_key_hex,
            "delegation_proof_hex": self.delegation_proof_hex,
        }

    @property
    def listings(self) -> list[SavedListing]:
        return self.services or [SavedListing(topic=topic) for topic in self.topics]


class _File(BaseModel):
    """The whole of agents.json."""

    agents: list[A2aldAgent] | None


class _AddressBook(_Part):
    """a2ald's address book, which is only counted."""

    aliases: dict[str, Any] = {}
    favorites: list[Any] = []


def read(folder: Path) -> list[A2aldAgent]:
    """Return all the folder's agents, checked, or fail for all of them.

    A rule that cannot be read may be the one that closes an agent.
    """
    path = folder if folder.is_file() else folder / FILE_NAME
    try:
        content = path.read_bytes()  # an editor may have left a byte order mark, or UTF-16
        agents = _File.model_validate_json(content.decode(json.detect_encoding(content))).agents or []
    except UnicodeDecodeError as error:
        raise _damaged(path, f"byte {error.start}", f"It is not {error.encoding.upper()} text") from None
    except FileNotFoundError:
        raise click.ClickException(f"There is no {path}. Give a2ald's data folder.") from None
    except ValidationError as error:
        fault = error.errors()[0]
        raise _damaged(path, ".".join(map(str, fault["loc"])), fault["msg"]) from None
    for number, agent in enumerate(agents):
        try:
            keys_admin.read_identity(agent.keys)
        except InvalidIdentity as error:
            raise _damaged(path, f"agents.{number}", str(error)) from None
    return agents


def check_stopped(folder: Path) -> None:
    """Fail if a2ald is running, since it has notes not yet on its disk, and still answers for the agents."""
    if _is_locked(folder / "daemon.lock"):
        raise click.ClickException(f"a2ald is running on {folder}, so nothing was imported. Stop it first.")


def count_address_book(folder: Path) -> int:
    """Count the labels and favourites in a2ald's address book. One that cannot be read counts as one."""
    try:
        book = _AddressBook.model_validate_json((folder / "address_book.json").read_bytes())
    except FileNotFoundError:
        return 0
    except (OSError, ValidationError):
        return 1
    return len(book.aliases) + len(book.favorites)


def count_former_agents(folder: Path, agents: list[A2aldAgent]) -> int:
    """Count the agents that were deleted from a2ald, which keeps their chat and rooms but not their keys."""
    present = {bytes(AID(one.aid)).hex() for one in agents}
    return sum(1 for path in folder.glob("agents/*") if path.is_dir() and path.name not in present)


def _is_locked(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        try:
            if sys.platform == "win32":
                file.read(1)  # locked bytes cannot be read
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
    return False


def _damaged(path: Path, place: str, reason: str) -> click.ClickException:
    where = f" at {place}" if place else ""
    return click.ClickException(f"{path} is damaged{where}, so nothing was imported. {reason.rstrip('.')}.")
