"""A member's voice: it signs an envelope, keeps the receipt, and waits to see the event in the log."""

import json
from typing import Any

from a2al._app_support import canonical_json as documents
from a2al._base.environment import Environment
from a2al._runtime.clock import Clock
from a2al.coalition import _a2a as a2a
from a2al.coalition._errors import HostFaulty
from a2al.coalition._line import Line
from a2al.coalition._rules import messages, shapes
from a2al.coalition._rules.messages import Voice
from a2al.coalition._rules.signing import Json
from a2al.coalition._source import Source
from a2al.core.errors import TooLarge

_HOST_FIELDS_BYTES = 200


class Speaker:
    def __init__(
        self, voice: Voice, line: Line, source: Source, environment: Environment, clock: Clock
    ) -> None:
        self.voice = voice
        self.environment = environment
        self._clock = clock
        self._line = line
        self._source = source

    def latest_time(self) -> float:
        """The latest that the host's time may be, so that a lifetime counted from it is not cut short."""
        return max(self.environment.wall(), self._clock.best_guess(), self._source.logged_at)

    def new_id(self) -> str:
        return shapes.ulid(self.environment.wall(), self.environment.random.randbytes(10))

    def write(self, type: str, payload: Json, **more: Any) -> Json:
        try:
            envelope = self.voice.write(type, payload, self.new_id(), **more)
            documents.canonical(a2a.call(envelope))  # in which it is nested deeper
        except documents.BadDocument as error:
            raise ValueError(f"The message's `payload` or `scope` is not plain JSON: {error}.") from None
        size, limit = len(documents.canonical(envelope)) + _HOST_FIELDS_BYTES, messages.ENVELOPE_BYTES_MAX
        if size > limit:
            raise TooLarge(f"This message is {size} bytes and the limit is {limit}.", size, limit)
        return dict(json.loads(json.dumps(envelope)))

    async def submit(self, envelope: Json) -> int:
        """Return its `seq`, once the receipt is on disk."""
        self._source.check()
        try:
            return await self._source.keep_receipt(await self._line.send(envelope))
        except HostFaulty as fault:
            self._source.fail(fault)
            raise

    async def say(self, type: str, payload: Json, **more: Any) -> str:
        """Return the event's id, once the state shows it. If cancelled, it may have been logged."""
        seq, id = await self.submit(envelope := self.write(type, payload, **more)), envelope["event_id"]
        while id not in self._source.events:
            if self._source.has_passed(seq):
                self._source.fail(
                    HostFaulty(f"The host signed for this message as event {seq}, which is another.")
                )
            self._source.check()
            await self._source.changed.wait()
        return str(id)
