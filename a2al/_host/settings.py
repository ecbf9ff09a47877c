"""A host remembers its settings in host.json, in its data folder. The flags of `a2al run` change them."""

import os
import re
import secrets
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, Self

from attrs import field, frozen
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from a2al import ANYONE, Node, StorageFailed
from a2al._runtime import network_admin
from a2al._runtime.keys import keys_admin

FILE_NAME = "host.json"
FILES_FOLDER = "files"
FAULTS_SHOWN = 3
FOR_ANYONE = "anyone"  # in `mailbox_for`

_FOR_THE_NODE = (
    *("bootstrap", "listen", "announce", "turn", "port_mapping", "network_key", "shutdown_timeout"),
    *("mailboxes", "mailbox_for", "mailbox_bytes"),
)
_REMEMBERED = (*_FOR_THE_NODE, "api_addr", "files", "require_token", "log_level", "token")


class HostSettings(BaseModel):
    """The content of host.json: the flags of `a2al run`, the host's address, and its agents' services.

    `api` is where the host last listened. `services` has each agent's TCP service, by AID. Only the process
    that has the folder's node open may save them.
    """

    model_config = ConfigDict(extra="allow")  # a later release's are kept

    format: Literal[1] = 1
    token: str = Field(default_factory=lambda: secrets.token_urlsafe(32), repr=False, min_length=1)
    bootstrap: list[str] = []
    network_key: str | None = Field(default=None, repr=False)
    listen: str = ":0"
    announce: str = ""
    turn: str = Field(default="", repr=False)
    port_mapping: bool = False
    shutdown_timeout: float = 30
    mailboxes: list[str] = []
    mailbox_for: list[str] = []
    mailbox_bytes: int = network_admin.MAILBOX_BYTES_DEFAULT
    api_addr: str | None = None
    require_token: bool = False
    log_level: Literal["debug", "info", "warning", "error"] = "warning"
    files: str | None = None
    api: str = ""
    services: dict[str, str] = {}
    unfinished_imports: list[str] = []  # the AIDs whose settings `a2al import` has yet to bring

    @classmethod
    def load(cls, folder: Path | None) -> Self:
        """Read a folder's settings, or return the defaults if it has none."""
        if folder is None:
            return cls()
        path = folder / FILE_NAME
        if not path.exists():
            return cls()
        try:
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError, ValidationError) as error:
            cause = _faults(error) if isinstance(error, ValidationError) else error
            raise StorageFailed(f"{path} cannot be read: {cause}. Mend it, or upgrade a2al-node.") from None

    def check_all_are_known(self, folder: Path) -> None:
        """Refuse a later release's fields, before a host starts: one of them could make it stricter."""
        if unknown := list(self.model_extra or ()):
            raise StorageFailed(
                f"{folder / FILE_NAME} has `{unknown[0]:.80}`, which is no setting of this release. "
                "Mend it, or upgrade a2al-node."
            )

    def save(self, folder: Path | None) -> None:
        try:
            if folder:
                keys_admin.save_document(folder / FILE_NAME, self.model_dump())
        except OSError as error:
            raise StorageFailed(f"{FILE_NAME} cannot be saved in {folder}: {error}.") from error

    def save_copy(self, folder: Path) -> None:
        """Save them in a backup, without our address, by which commands would take this host for its own."""
        self.model_copy(update={"api": ""}).save(folder)

    def check_backup_goes_to(self, folder: Path) -> None:
        """Refuse a backup in the folder that tools can read."""
        if self.files and Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(self.files)):
            raise ValueError(f"Tools can read {self.files}, and a backup has the keys. Put it elsewhere.")


def _faults(error: ValidationError) -> str:
    """Describe each fault by the name of its field, and never by its value, which may be a secret."""
    faults = []
    for fault in error.errors(include_input=False)[:FAULTS_SHOWN]:
        name = ".".join(map(str, fault["loc"]))
        faults.append(f"`{name:.80}`: {fault['msg']}" if name else fault["msg"])
    return "; ".join(faults)


@frozen
class RunOptions:
    """The flags that one start of a host was given.

    The data folder remembers each flag, so None means as last time. A name in `reset` goes back to its
    default. `key_file` is where `network_key` was read from, if it was.
    """

    data_dir: Path
    listen: str | None = None
    api_addr: str | None = None
    bootstrap: list[str] | None = None
    announce: str | None = None
    port_mapping: bool | None = None
    shutdown_timeout: float | None = None
    mailboxes: list[str] | None = None
    mailbox_for: list[str] | None = None
    mailbox_bytes: int | None = None
    files: str | None = None
    require_token: bool | None = None
    log_level: str | None = None
    token: str | None = field(default=None, repr=False)
    turn: str | None = field(default=None, repr=False)
    network_key: str | None = field(default=None, repr=False)
    key_file: Path | None = None
    reset: tuple[str, ...] = ()

    def settings(self) -> HostSettings:
        """Return the folder's settings with these flags in place, or raise `ValueError`. It saves nothing."""
        changes = self._changes()
        settings = HostSettings.load(self.data_dir).model_copy(update=changes)
        for name in _REMEMBERED:
            try:
                _check_setting(name, getattr(settings, name))
            except ValueError as error:
                if name in changes:
                    raise
                raise ValueError(
                    f"`{name}` in {self.data_dir / FILE_NAME} cannot be used. {error} "
                    f"`--reset {flag_name(name)}` forgets it."
                ) from None
        try:
            make_node(self.data_dir, settings)
        except ValueError as error:  # values that are unfit only together, of which one may be from last time
            raise ValueError(f"{error} `--reset NAME` forgets a flag that the folder remembers.") from None
        if self.key_file and self._tools_can_read(self.key_file, settings):
            raise ValueError(
                f"Tools can read {self.key_file}, in the --files folder. Keep the key elsewhere."
            )
        return settings

    def unmet(self) -> list[str]:
        """Return the names of the flags that the folder's running host does not obey."""
        running = HostSettings.load(self.data_dir)
        return [
            flag_name(name)
            for name, wanted in self._changes().items()
            if not self._is_in_force(running, name, wanted)
        ]

    def remembered_flags(self, settings: HostSettings) -> list[str]:
        """Return the flags that are in force only because they were remembered, as they would be typed.

        They show no secret, and leave out the seeds and the key, which a host reports at every start.
        """
        defaults = HostSettings()
        left_out = {"token", "bootstrap", "network_key", *self._changes()}
        words = []
        for name in _REMEMBERED:
            value = getattr(settings, name)
            if name in left_out or value == getattr(defaults, name):
                continue
            if name == "turn":
                words.append("--turn ***")
            elif value is True:
                words.append(f"--{flag_name(name)}")
            elif isinstance(value, list):
                words.append(f"--{flag_name(name)} {shlex.quote(','.join(value))}")
            else:
                words.append(f"--{flag_name(name)} {shlex.quote(str(value))}")
        return words

    def _changes(self) -> dict[str, Any]:
        """Return the new value of each setting that a flag gives or resets."""
        given = {name: getattr(self, name) for name in _REMEMBERED if getattr(self, name) is not None}
        for name in self.reset:
            if name in given:
                raise ValueError(
                    f"`--reset {flag_name(name)}` forgets what a flag or a variable also gives. Drop one."
                )
        return given | {name: getattr(HostSettings(), name) for name in self.reset}

    def _is_in_force(self, running: HostSettings, name: str, wanted: Any) -> bool:
        if name not in running.model_fields_set:  # a host of release 0.1.0 does not record it
            return False
        actual = getattr(running, name)
        if name == "files":
            return _files_folder(self.data_dir, actual) == _files_folder(self.data_dir, wanted)
        if name == "api_addr" and wanted:
            return _is_at(actual or running.api.removeprefix("http://"), wanted)
        if name == "listen":
            return _is_at(actual, wanted)
        if isinstance(wanted, list):
            return set(actual) == set(wanted)
        return bool(actual == wanted)

    def _tools_can_read(self, path: Path, settings: HostSettings) -> bool:
        path = Path(os.path.realpath(path))
        data = Path(os.path.realpath(self.data_dir))
        is_the_nodes_own = path.is_relative_to(data) and not path.is_relative_to(data / FILES_FOLDER)
        return path.is_relative_to(_files_folder(self.data_dir, settings.files)) and not is_the_nodes_own


def make_node(folder: Path, settings: HostSettings) -> Node:
    """Make the node that the settings describe, without opening it."""
    return Node(folder, **{name: _node_option(name, getattr(settings, name)) for name in _FOR_THE_NODE})


def flag_name(setting: str) -> str:
    return "api-token" if setting == "token" else setting.replace("_", "-")


def setting_names(flags: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in _REMEMBERED if flag_name(name) in flags)


def _node_option(name: str, value: Any) -> Any:
    """Turn a setting into the value that `Node` takes."""
    if name == "mailbox_for":
        return [ANYONE if one.lower() == FOR_ANYONE else one for one in value]
    return value


def _check_setting(name: str, value: Any) -> None:
    """Raise `ValueError` if one setting's value cannot be used."""
    if name in _FOR_THE_NODE:
        Node(**{name: _node_option(name, value)})
    elif name == "api_addr" and value is not None:
        network_admin.parse_address(value)
    elif name == "token" and not re.fullmatch("[!-~]+", value):
        raise ValueError("The API's token goes in a header, so it is printable ASCII with no spaces.")


def _files_folder(data_dir: Path, files: str | None) -> Path:
    return Path(os.path.realpath(os.path.expanduser(files or data_dir / FILES_FOLDER)))


def _is_at(actual: str, wanted: str) -> bool:
    """Return whether the actual address is the one wanted. Port 0 asks for any."""
    try:
        host, port = network_admin.parse_address(actual)
    except ValueError:  # no host has run on the folder, or its file was edited
        return False
    wanted_host, wanted_port = network_admin.parse_address(wanted)
    return host == wanted_host and wanted_port in (0, port)
