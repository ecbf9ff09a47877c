"""What a host remembers in its data folder, beside the node's own files."""

import os
import secrets
from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from a2al import StorageFailed
from a2al._runtime.keys import keys_admin

FILE_NAME = "host.json"
FAULTS_SHOWN = 3


class Settings(BaseModel):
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
    api_addr: str | None = None
    require_token: bool = False
    log_level: Literal["debug", "info", "warning", "error"] = "warning"
    files: str | None = None
    api: str = ""
    services: dict[str, str] = {}
    unfinished_imports: list[str] = []  # the AIDs whose settings `a2al import` has yet to bring

    @classmethod
    def load(cls, folder: Path | None) -> Self:
        if folder is None or not (path := folder / FILE_NAME).exists():
            return cls()
        try:
            return cls.model_validate_json(path.read_text(encoding="utf-8-sig"))
        except (OSError, UnicodeError, ValidationError) as error:
            cause = _faults(error) if isinstance(error, ValidationError) else error
            raise StorageFailed(f"{path} cannot be read: {cause}. Mend it, or upgrade a2al-node.") from None

    def check_all_are_known(self, folder: Path) -> None:
        """For a host that is about to start. A field that it ignored could be one that makes it stricter."""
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
        """For a backup. With our address, the commands would take this host for that folder's."""
        self.model_copy(update={"api": ""}).save(folder)

    def check_backup_goes_to(self, folder: Path) -> None:
        if self.files and Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(self.files)):
            raise ValueError(f"Tools can read {self.files}, and a backup has the keys. Put it elsewhere.")


def _faults(error: ValidationError) -> str:
    """Each with the name of its field, and never its value, which may be a secret."""
    faults = []
    for fault in error.errors(include_input=False)[:FAULTS_SHOWN]:
        name = ".".join(map(str, fault["loc"]))
        faults.append(f"`{name:.80}`: {fault['msg']}" if name else fault["msg"])
    return "; ".join(faults)
