"""Following the draft's feed, for a host that does not show its signed log. Nothing in it can be verified."""

import json
from typing import Any

import anyio
import httpx2
import jsonpatch
import jsonpointer
import pydantic

from a2al._app_support import canonical_json as documents
from a2al._app_support.http_service import Answer
from a2al._db.database import Store
from a2al.coalition._errors import HostFaulty
from a2al.coalition._line import Line, checked
from a2al.coalition._rules.state import State
from a2al.coalition._source import Source

STREAM_CHARACTERS_MAX = 256 * 2**20
MALFORMED = (
    ValueError,
    LookupError,
    TypeError,
    RecursionError,
    jsonpatch.JsonPatchException,
    jsonpointer.JsonPointerException,
)


class _Event(pydantic.BaseModel):
    type: str
    seq: int
    on_behalf_of: str
    payload: dict[str, Any]


class Hearsay(Source):
    def __init__(self, line: Line, store: Store) -> None:
        super().__init__(line, store)
        self._state: State | None = None
        self._document: Any = None

    @property
    def is_ready(self) -> bool:
        return self._state is not None

    def look(self) -> State:
        assert self._state
        return self._state.model_copy(deep=True)

    async def _read_once(self) -> None:
        began, size = anyio.current_time(), 0
        async with self._line.stream("/v1/feed") as response:
            checked(self._line.remote, Answer(response.status_code, None))
            if "content-encoding" in response.headers:
                raise HostFaulty("The feed is compressed, which was not asked for.")
            with anyio.CancelScope() as reading:  # since a `break` would leave httpx2's generators suspended
                async for event in httpx2.EventSource(response, STREAM_CHARACTERS_MAX):
                    try:
                        if (size := size + len(event.data)) > STREAM_CHARACTERS_MAX:
                            raise ValueError("it is too large")
                        self._take(documents.read(event.data))
                    except MALFORMED as error:
                        self.fail(HostFaulty(f"The feed is malformed: {error!s:.200}"))
                        reading.cancel()
        await anyio.sleep_until(began + 1)

    def _take(self, event: Any) -> None:
        match event:
            case {"type": "STATE_SNAPSHOT", "snapshot": snapshot}:
                self._document, self.events = snapshot, {}
            case {"type": "STATE_DELTA", "delta": list(delta)}:
                if any(step["op"] == "copy" for step in delta):
                    raise ValueError("a patch that copies could grow without bound")
                self._document = jsonpatch.apply_patch(self._document, delta, in_place=True)
            case _:
                return
        new = {id: one for id, one in dict(self._document["events"]).items() if id not in self.events}
        new, room = documents.read(json.dumps([new, self._document["room"]]))  # patches may have nested them
        self.events |= {id: _Event.model_validate(one).model_dump() for id, one in new.items()}
        self._state, self.is_current = State.model_validate(room), True
        self.changed.notify()
