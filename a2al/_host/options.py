"""The flags of `a2al run`. The data folder remembers each, so one that is left out is as last time."""

import os
import re
import shlex
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from attrs import field, frozen

from a2al import Node
from a2al._host.host import FILES_FOLDER
from a2al._host.settings import FILE_NAME, Settings
from a2al._runtime import network_admin

_FOR_THE_NODE = ("bootstrap", "listen", "announce", "turn", "port_mapping", "network_key")
_REMEMBERED = (*_FOR_THE_NODE, "api_addr", "files", "require_token", "log_level", "token")


@frozen
class Options:
    """What one start of a host was given. None is as last time, and a name in `reset` is as at first.

    `key_file` is where `network_key` was read from, if it was.
    """

    data_dir: Path
    listen: str | None = None
    api_addr: str | None = None
    bootstrap: list[str] | None = None
    announce: str | None = None
    port_mapping: bool | None = None
    files: str | None = None
    require_token: bool | None = None
    log_level: str | None = None
    token: str | None = field(default=None, repr=False)
    turn: str | None = field(default=None, repr=False)
    network_key: str | None = field(default=None, repr=False)
    key_file: Path | None = None
    reset: tuple[str, ...] = ()

    def settings(self) -> Settings:
        """The folder's settings with these in place. It saves nothing, and raises `ValueError` if unfit."""
        changes = self._changes()
        settings = Settings.load(self.data_dir).model_copy(update=changes)
        for name in _REMEMBERED:
            try:
                _check(name, getattr(settings, name))
            except ValueError as error:
                if name in changes:
                    raise
                raise ValueError(
                    f"`{name}` in {self.data_dir / FILE_NAME} cannot be used. {error} "
                    f"`--reset {flag_name(name)}` forgets it."
                ) from None
        try:
            node_for(self.data_dir, settings)
        except ValueError as error:  # values that are unfit only together, of which one may be from last time
            raise ValueError(f"{error} `--reset NAME` forgets a flag that the folder remembers.") from None
        if self.key_file and self._tools_can_read(self.key_file, settings):
            raise ValueError(
                f"Tools can read {self.key_file}, in the --files folder. Keep the key elsewhere."
            )
        return settings

    def unmet(self) -> list[str]:
        """The names of the flags that the folder's running host does not obey."""
        running = Settings.load(self.data_dir)
        return [
            flag_name(name)
            for name, wanted in self._changes().items()
            if not self._has(running, name, wanted)
        ]

    def recalled(self, settings: Settings) -> list[str]:
        """What is in force only because it was remembered, as it would be typed.

        It has no secret, and leaves out the seeds and the key, which a host reports at every start.
        """
        usual, changes, words = Settings(), self._changes(), []
        for name in _REMEMBERED:
            value = getattr(settings, name)
            if (
                name in changes
                or name in ("token", "bootstrap", "network_key")
                or value == getattr(usual, name)
            ):
                continue
            if name == "turn":
                words.append("--turn ***")
            else:
                words.append(f"--{flag_name(name)}" + ("" if value is True else f" {shlex.quote(value)}"))
        return words

    def _changes(self) -> dict[str, Any]:
        given = {name: value for name in _REMEMBERED if (value := getattr(self, name)) is not None}
        for name in self.reset:
            if name in given:
                raise ValueError(
                    f"`--reset {flag_name(name)}` forgets what a flag or a variable also gives. Drop one."
                )
        return given | {name: getattr(Settings(), name) for name in self.reset}

    def _has(self, running: Settings, name: str, wanted: Any) -> bool:
        if name not in running.model_fields_set:  # a host of release 0.1.0 does not record it
            return False
        had = getattr(running, name)
        if name == "files":
            return _files_folder(self.data_dir, had) == _files_folder(self.data_dir, wanted)
        if name == "api_addr" and wanted:
            return _is_at(had or running.api.removeprefix("http://"), wanted)
        if name == "listen":
            return _is_at(had, wanted)
        if name == "bootstrap":
            return set(had) == set(wanted)
        return bool(had == wanted)

    def _tools_can_read(self, path: Path, settings: Settings) -> bool:
        path, data = Path(os.path.realpath(path)), Path(os.path.realpath(self.data_dir))
        is_the_nodes_own = path.is_relative_to(data) and not path.is_relative_to(data / FILES_FOLDER)
        return path.is_relative_to(_files_folder(self.data_dir, settings.files)) and not is_the_nodes_own


def node_for(folder: Path, settings: Settings) -> Node:
    return Node(folder, **{name: getattr(settings, name) for name in _FOR_THE_NODE})


def flag_name(setting: str) -> str:
    return "api-token" if setting == "token" else setting.replace("_", "-")


def setting_names(flags: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in _REMEMBERED if flag_name(name) in flags)


def _check(name: str, value: Any) -> None:
    if name in _FOR_THE_NODE:
        Node(**{name: value})
    elif name == "api_addr" and value is not None:
        network_admin.parse_address(value)
    elif name == "token" and not re.fullmatch("[!-~]+", value):
        raise ValueError("The API's token goes in a header, so it is printable ASCII with no spaces.")


def _files_folder(data_dir: Path, files: str | None) -> Path:
    return Path(os.path.realpath(os.path.expanduser(files or data_dir / FILES_FOLDER)))


def _is_at(had: str, wanted: str) -> bool:
    """Port 0 asks for any."""
    try:
        host, port = network_admin.parse_address(had)
    except ValueError:  # no host has run on the folder, or its file was edited
        return False
    wanted_host, wanted_port = network_admin.parse_address(wanted)
    return host == wanted_host and wanted_port in (0, port)
