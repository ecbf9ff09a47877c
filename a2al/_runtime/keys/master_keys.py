"""The master keys that a node keeps for its agents."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from a2al._base.errors import StorageFailed
from a2al._db.database import Store
from a2al._runtime.keys.identity import MasterKey
from a2al.core.errors import InvalidIdentity
from a2al.core.identity.aid import AID

MASTER_KEYS_FOLDER = "master-keys"


class MasterKeys:
    """The master keys in a data folder, a file for each; or in memory, for a node with no folder."""

    def __init__(self, folder: Path | None, store: Store) -> None:
        self._folder = folder
        self._store = store
        self._unsaved: dict[AID, MasterKey] = {}

    async def save(self, master: MasterKey) -> Path | None:
        """Return its file, or None for a node with no folder."""
        if (path := self._path(master.aid)) is None:
            self._unsaved[master.aid] = master
        elif not path.exists():
            try:
                await self._store.worker.run(partial(master.save, path))
            except OSError as error:
                raise StorageFailed(f"The master key cannot be saved as {path}: {error}.") from error
        return path

    async def find(self, aid: AID) -> MasterKey:
        if path := self._path(aid):
            with suppress(FileNotFoundError):
                return await self._store.worker.run(partial(MasterKey.load, path))
        if master := self._unsaved.get(aid):
            return master
        raise InvalidIdentity(
            f"The master key of {aid} is not {f'at {path}' if path else 'on this node'}. "
            "Pass it to `rotate`, or pass an identity that it has issued."
        )

    def forget(self, aid: AID) -> None:
        """A file stays, since it may be the only copy."""
        self._unsaved.pop(aid, None)

    def _path(self, aid: AID) -> Path | None:
        return self._folder and self._folder / MASTER_KEYS_FOLDER / f"{aid}.json"
