"""The driver of a `Download`: a task for each of its connections, and the writing of what they bring."""

from collections.abc import Callable
from contextlib import AsyncExitStack, closing, suppress
from functools import partial

import anyio
from attrs import Factory, define, frozen

from a2al._base.concurrency import BackgroundTasks, Notifier, WakeTimer, open_tasks
from a2al._net.extra_connections import ExtraConnections
from a2al._net.pool import Pool
from a2al._net.rpc import FAILURES, TIMEOUT_S, ask
from a2al._net.stream import AsyncStream
from a2al._runtime.agent_store import AgentStore
from a2al._runtime.objects.disk import PartialFile
from a2al.core.objects import wire
from a2al.core.objects.download import (
    Channel,
    CheckSource,
    CloseChannel,
    Download,
    DownloadOutput,
    OpenChannel,
    ProbeRoundTrip,
    RequestRange,
    WritePieces,
)
from a2al.core.objects.refs import ObjectRef, ObjectSource
from a2al.core.objects.transfer import AskSource
from a2al.core.quic import control
from a2al.core.quic.connection import Connection
from a2al.core.quic.pool_policy import Traffic

HEAD_TIMEOUT_S = 120.0  # a source may be busy, or may have to hash its file again
BODY_TIMEOUT_S = 5.0  # with nothing coming

Progress = Callable[[int, int | None], object]


@frozen
class FetchJob:
    """An object that is wanted, and the file that it goes to. `bytes_max` bounds one of no declared size."""

    ref: ObjectRef
    bytes_max: int
    file: PartialFile
    progress: Progress


@define
class _ChannelTask:
    """What the task of one channel shares with the driver."""

    scope: anyio.CancelScope = Factory(anyio.CancelScope)
    request: RequestRange | None = None
    requested: Notifier = Factory(Notifier)
    connection: Connection | None = None
    is_probing: bool = False


class DownloadDriver:
    """Drives the `Download` of one attempt. It does not use `MachineLoop`, because it waits for the disk."""

    def __init__(
        self, job: FetchJob, attempt: AskSource, agent_store: AgentStore, pool: Pool, extra: ExtraConnections
    ) -> None:
        self._job = job
        self._attempt = attempt
        self._aid = agent_store.agent_context.aid
        self._now = agent_store.environment.now
        self._pool = pool
        self._extra = extra
        self.machine = Download(attempt, job.file.hasher.size, extra.permit, self._now())
        self._timer = WakeTimer()
        self._written = Notifier()
        self._channel_tasks: dict[Channel, _ChannelTask] = {}
        self._pooled: dict[ObjectSource, Connection] = {}  # the one on which each last answered
        self._timeout = anyio.move_on_after(attempt.timeout_s)
        self._failure: Exception | None = None  # the latest of the attempt's own source

    @property
    def has_used_others(self) -> bool:
        return self.machine.has_used_others

    async def run(self, on_written: Callable[[], None]) -> bool:
        """Fill the file, or return False if the attempt runs out of time. Raise if its source fails."""
        machine = self.machine
        with self._timeout, closing(machine):
            async with open_tasks() as tasks:
                while not machine.is_whole:
                    if machine.has_failed:
                        raise self._failure or TimeoutError
                    await self._step(tasks, on_written)
        return machine.is_whole

    async def _step(self, tasks: BackgroundTasks, on_written: Callable[[], None]) -> None:
        """Carry out the machine's outputs, or wait if it has none."""
        outputs = self.machine.drain(self._now())
        for output in outputs:
            if isinstance(output, WritePieces):
                await self._job.file.write(output.pieces)
                self.machine.handle_written(self._now())
                self._written.notify()
                on_written()
                self._job.progress(self._job.file.hasher.size, self.machine.size)
            else:
                self._carry_out(output, tasks)
        if not outputs:
            self._timer.wake_by(self.machine.deadline)
            await self._timer.wait()

    def _carry_out(self, output: DownloadOutput, tasks: BackgroundTasks) -> None:
        match output:
            case OpenChannel(channel):
                self._channel_tasks[channel] = _ChannelTask()
                tasks.start(self._run_channel, channel, self._channel_tasks[channel])
            case CloseChannel(channel):
                self._channel_tasks.pop(channel).scope.cancel()
            case RequestRange(channel):
                self._channel_tasks[channel].request = output
                self._channel_tasks[channel].requested.notify()
            case ProbeRoundTrip(channel):
                tasks.start(self._probe, channel, self._channel_tasks[channel])
            case CheckSource(source):
                tasks.start(self._check, source)

    async def _run_channel(self, channel: Channel, task: _ChannelTask) -> None:
        source = channel.source
        try:
            with task.scope:
                async with AsyncExitStack() as stack:
                    if not channel.is_pooled:
                        dial = self._extra.beside(self._pooled[source])
                        task.connection = await stack.enter_async_context(dial)
                    while True:
                        task.request = None
                        self.machine.handle_ready(channel)
                        self._timer.wake()
                        while task.request is None:
                            await task.requested.wait()
                        await self._fetch(task.request, task)
        except FAILURES as error:
            if source == self._attempt.source:
                self._failure = error
            self.machine.handle_failed(channel, self._now())
            self._timer.wake()

    async def _fetch(self, request: RequestRange, task: _ChannelTask) -> None:
        source = request.channel.source
        start = request.range.position
        data = wire.write_request(self._job.ref.id, source.grant, start, request.end)
        if request.channel.is_pooled:
            stream = await self._ask_pooled(source, data)
            task.connection = stream.connection
        else:
            stream = self._ask_on(task, data)
        size = self._job.ref.size if self.machine.size is None else self.machine.size
        with stream:
            await self._read(
                stream, request, wire.ObjectResponse(start, size, self._job.bytes_max, request.end)
            )

    async def _read(self, stream: AsyncStream, request: RequestRange, response: wire.ObjectResponse) -> None:
        wire.check_admitted(await stream.parse(control.read_admission_result, TIMEOUT_S))
        timer = stream.progress_timeout(HEAD_TIMEOUT_S)
        while request.range.missing and not response.is_whole:
            while self.machine.is_backed_up:
                await self._written.wait()
            if not stream.raw.readable:
                await stream.wait_readable_within(timer)
            had_begun = response.has_begun
            self._feed(request.channel, response, await stream.receive())
            if response.has_begun and not had_begun:
                timer = stream.progress_timeout(BODY_TIMEOUT_S)
        if response.is_whole:
            stream.close()

    def _feed(self, channel: Channel, response: wire.ObjectResponse, data: bytes) -> None:
        if channel.source == self._attempt.source:
            self._timeout.deadline += self._attempt.extra_time_s(len(data))
        pieces = response.feed(data)
        if response.has_begun:
            self.machine.handle_response(channel, response, pieces, self._now())
        if self.machine.is_backed_up:
            self._timer.wake()
        else:
            self._timer.wake_by(self.machine.deadline)

    async def _probe(self, channel: Channel, task: _ChannelTask) -> None:
        if task.is_probing:
            return
        task.is_probing = True
        with suppress(*FAILURES), self._ask_on(task, wire.write_probe()) as stream:
            response = await _read_head(stream, size=0)
            if response.round_trip_s is not None:
                self.machine.handle_round_trip(channel, response.round_trip_s)
        task.is_probing = False

    async def _check(self, source: ObjectSource) -> None:
        assert self.machine.size is not None
        response = None
        request = wire.write_head_request(self._job.ref.id, source.grant)
        with suppress(*FAILURES), await self._ask_pooled(source, request) as stream:
            response = await _read_head(stream, self.machine.size)
        self.machine.handle_checked(source, response)

    async def _ask_pooled(self, source: ObjectSource, request: bytes) -> AsyncStream:
        stream = await self._pool.ask(
            self._aid, source.peer, partial(ask, request=request), traffic=Traffic.OBJECTS
        )
        self._pooled[source] = stream.connection
        return stream

    def _ask_on(self, task: _ChannelTask, request: bytes) -> AsyncStream:
        assert task.connection is not None
        stream = self._extra.open_stream(task.connection)
        ask(stream, request)
        return stream


async def _read_head(stream: AsyncStream, size: int) -> wire.ObjectResponse:
    """Read a response that has no body, and close the stream."""
    wire.check_admitted(await stream.parse(control.read_admission_result, TIMEOUT_S))
    response = wire.ObjectResponse(0, size, size)
    timer = stream.progress_timeout(TIMEOUT_S)
    while not response.has_begun:
        await stream.wait_readable_within(timer)
        response.feed(await stream.receive())
    stream.close()
    return response
