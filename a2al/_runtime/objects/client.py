"""The driver of one `Transfer`: asking sources in turn, and writing what they send."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import anyio

from a2al._base.errors import ConnectionLost, ObjectUnavailable, PeerNotFound, PeerUnreachable
from a2al._net.pool import Pool
from a2al._net.rpc import TIMEOUT_S, ask
from a2al._net.stream import AsyncStream
from a2al._runtime.context import AgentContext
from a2al._runtime.objects.disk import Partial
from a2al.core.errors import Malformed
from a2al.core.objects import wire
from a2al.core.objects.refs import ObjectRef, Source
from a2al.core.objects.transfer import HURRY_BYTES_PER_S, Transfer
from a2al.core.quic import control

HEAD_TIMEOUT_S = 120.0  # a holder may be busy, or may have to hash its file again
SILENCE_MAX_S = 5.0
WRITE_BYTES, WRITE_PAUSE_S = 2**20, 0.1  # what has come is written at whichever is reached first


class Fetch:
    """`bytes_max` bounds an object whose size nobody has declared."""

    def __init__(
        self,
        ref: ObjectRef,
        file: Partial,
        agent_context: AgentContext,
        pool: Pool,
        bytes_max: int,
        progress: Callable[[int, int | None], object],
    ) -> None:
        self._ref = ref
        self._file = file
        self._agent_context = agent_context
        self._pool = pool
        self._bytes_max = bytes_max
        self._progress = progress

    async def run(self, sources: Sequence[Source]) -> Source:
        """Fill the file with the right bytes, and return who gave the last of them."""
        transfer, file = Transfer(sources), self._file
        while turn := transfer.next_turn():
            await anyio.sleep(turn.pause_s)
            self._agent_context.check_can_sign()
            had, source = file.digest.size, turn.source
            try:
                with anyio.move_on_after(turn.answer_s) as hurry:
                    opening = partial(ask, request=wire.write_request(self._ref.id, source.grant, had))
                    with await self._pool.ask(self._agent_context.aid, source.peer, opening) as channel:
                        await self._read(channel, transfer, hurry)
            except (wire.Refused, Malformed) as error:
                if not had:
                    await file.discard()
                transfer.handle_refusal(source, str(error))
            except (PeerNotFound, PeerUnreachable) as error:
                reason = str(error).removeprefix(f"{source.peer} ").removesuffix(".")
                transfer.handle_lost(source, reason, anyio.current_time())
            except (ConnectionLost, TimeoutError):
                transfer.handle_lost(source, "it was cut off", anyio.current_time())
            else:
                if file.digest.id == self._ref.id:
                    return source
                if hurry.cancelled_caught:
                    transfer.handle_slow(source)
                else:
                    await file.discard()
                    transfer.handle_wrong_hash(source, resumed=had > 0)
        reasons = "; ".join(f"{peer}: {reason}" for peer, reason in list(transfer.reasons.items())[:8])
        advice = f" Calling again goes on from byte {file.digest.size:,}." if file.digest.size else ""
        raise ObjectUnavailable(
            f"{self._ref.name!r} ({self._ref.id}) cannot be fetched. "
            f"{reasons or 'No message or room of this agent names anyone who can be asked'}.{advice}"
        )

    async def _read(self, channel: AsyncStream, transfer: Transfer, hurry: anyio.CancelScope) -> None:
        file, deadline = self._file, hurry.deadline
        response = wire.Response(file.digest.size, self._ref.size, self._bytes_max)
        if not await channel.parse(control.read_result, TIMEOUT_S):
            raise wire.Refused("it denies this agent")
        pieces, write_at = list[bytes](), -math.inf
        for_head = channel.patience(HEAD_TIMEOUT_S)
        for_body = None
        while not response.is_whole:
            if not channel.stream.readable:
                if response.has_begun:
                    for_body = for_body or channel.patience(SILENCE_MAX_S)
                await channel.wait_readable_within(for_body or for_head)
            pieces += response.feed(await channel.receive())
            hurry.deadline = deadline + channel.stream.received / HURRY_BYTES_PER_S
            is_due = response.is_whole or anyio.current_time() >= write_at
            if pieces and (is_due or sum(map(len, pieces)) >= WRITE_BYTES):
                await file.write(pieces)
                pieces, write_at = [], anyio.current_time() + WRITE_PAUSE_S
                transfer.handle_progress(file.digest.size, anyio.current_time())
                self._progress(file.digest.size, response.size)
        channel.close()
