"""The connection pool, from which every feature gets its streams to peers.

`PoolPolicy` and `StreamRequest` make the decisions. This module runs the dials and does the waiting.
"""

import logging
from collections.abc import Callable
from copy import copy

import anyio

from a2al._base.concurrency import BackgroundTasks, Notifier
from a2al._base.environment import Environment
from a2al._base.errors import ConnectionLost, NodeClosed, PeerNotFound, PeerUnreachable
from a2al._net.dht import DhtDriver
from a2al._net.dialler import Dialler
from a2al._net.quic import QuicDriver
from a2al._net.stream import AsyncStream
from a2al.core.addresses import Address
from a2al.core.dht.records import RecordType
from a2al.core.errors import A2ALError, Malformed
from a2al.core.identity.aid import AID, node_id
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.machine import Instant
from a2al.core.quic.events import Closed, StreamsAvailable, Welcomed
from a2al.core.quic.pool_policy import CheckKey, Pair, PoolPolicy, SharedDial, StartDial, Traffic
from a2al.core.quic.stream_request import (
    ANSWER_TIMEOUT_S,
    AskToWithdraw,
    DialFailed,
    NeverAnswered,
    OutcomeUnknown,
    RequestOutput,
    StreamAbandoned,
    StreamAccepted,
    StreamRequest,
    UseConnection,
)
from a2al.core.quic.withdrawal import ANSWER_BYTES, WithdrawalAnswer

logger = logging.getLogger("a2al.connections")


class Pool:
    """Opens streams to peers, on the connections that it has or on new ones.

    Where a method takes `at`, that is the peer's known address, which spares the search for its record.
    """

    def __init__(
        self,
        quic: QuicDriver,
        dht: DhtDriver,
        dialler: Dialler,
        verifier: DelegationVerifier,
        tasks: BackgroundTasks,
        environment: Environment,
    ) -> None:
        self._quic = quic
        self._dht = dht
        self._dialler = dialler
        self._tasks = tasks
        self._environment = environment
        self._policy = PoolPolicy(verifier)
        self._waiters: dict[Pair, Notifier] = {}
        quic.on(StreamsAvailable, self._handle_streams_available)
        quic.on(Closed, self._handle_closed)

    async def ask(
        self,
        local: AID,
        peer: AID,
        opening: Callable[[AsyncStream], object],
        at: Address | None = None,
        *,
        traffic: Traffic = Traffic.MESSAGES,
        runs_once: bool = False,
        check: Callable[[], None] | None = None,
    ) -> AsyncStream:
        """Open a stream, and return it once the peer has answered what `opening` writes on it, if anything.

        If the connection proves to be dead, as after the peer's restart, another stream is opened. So what
        is written must be safe to deliver twice.

        With `runs_once`, that need not be so if the stream `is_withdrawable`. `ConnectionLost` is then raised
        in place of another try, unless the peer has certainly not seen the first.

        `check` is called before each look for a connection, and may raise.
        """
        request = StreamRequest(self._policy, (local, peer), traffic, at, runs_once=runs_once)
        while True:
            if check:
                check()
            output = self._step(request)
            if not isinstance(output, UseConnection):
                self._tasks.check_open()  # on a closed node, nothing would end the wait
                await self._changed(request.pair)
                continue
            stream = AsyncStream(self._quic, output.connection, output.connection.open_stream())
            stream.is_withdrawable = output.is_withdrawable
            is_accepted = False
            try:
                opening(stream)
                request.handle_written(stream.raw, self._environment.now())
                stream.push()
                while not isinstance(output := self._step(request), StreamAccepted | StreamAbandoned):
                    if isinstance(output, AskToWithdraw):
                        await self._withdraw(request, output.request, at)
                    else:
                        await stream.changed(request.deadline)
                is_accepted = isinstance(output, StreamAccepted)
            finally:
                if not is_accepted:
                    stream.abort()
            if is_accepted:
                return stream

    async def reach(self, local: AID, peer: AID) -> None:
        """Show that the peer answers now, by a new connection, which then replaces any unused ones."""
        self._tasks.check_open()
        now = self._environment.now()
        dial = self._policy.dial((local, peer), Traffic.CALLS, None, now)
        self._drain_policy(now)
        while not dial.is_done:
            await self._changed((local, peer))
        if dial.error:
            raise copy(dial.error)

    def retire_all(self, local: AID) -> None:
        """Make an agent's next calls dial afresh. Calls in progress go on."""
        self._policy.retire_all(local)
        self._drain_policy(self._environment.now())

    def check_key(self, peer: AID) -> None:
        """Search in the background for a newer key of a peer that has dialled us."""
        self._policy.check_key(peer)
        self._drain_policy(self._environment.now())

    async def _run_key_check(self, peer: AID) -> None:
        await self._dht.search_in_full(node_id(peer), RecordType.ENDPOINT)
        now = self._environment.now()
        self._policy.handle_key_checked(peer, now)
        self._drain_policy(now)

    async def _withdraw(self, request: StreamRequest, question: bytes, at: Address | None) -> None:
        """Ask the peer to withdraw the request's stream, and tell the request what comes of that."""

        def opening(stream: AsyncStream) -> None:
            stream.write(question)
            stream.finish()

        try:
            with await self.ask(*request.pair, opening, at, traffic=request.traffic) as stream:
                answer = WithdrawalAnswer.decode(await stream.receive_all(ANSWER_BYTES, ANSWER_TIMEOUT_S))
                stream.close()
        except (PeerNotFound, PeerUnreachable, ConnectionLost) as error:
            request.handle_withdrawal_failed(str(error))
        except (Malformed, TimeoutError):
            request.handle_withdrawal_failed("It did not say whether it had got the request.")
        else:
            request.handle_withdrawal(answer, stream.connection.address, self._environment.now())
        self._quic.flush_soon()

    def _step(self, request: StreamRequest) -> RequestOutput | None:
        """Return the request's next output, or None if it has to wait. Raise if it has failed."""
        now = self._environment.now()
        outputs = request.drain(now)
        self._drain_policy(now)
        if not outputs:
            return None
        [output] = outputs
        _, peer = request.pair
        if type(output) is DialFailed:
            raise copy(output.error)  # each of those who shared the dial needs a traceback of its own
        if type(output) is NeverAnswered:
            raise PeerUnreachable(
                f"{peer} took {output.attempts} streams and answered none: {output.reason}. Try later.", peer
            )
        if type(output) is OutcomeUnknown:
            self._tasks.check_open()
            raise ConnectionLost(
                f"{peer} fell silent after the request was sent, and may have acted on it. {output.reason}",
                peer,
            )
        return output

    async def _changed(self, pair: Pair) -> None:
        await self._waiters.setdefault(pair, Notifier()).wait()

    def _drain_policy(self, now: Instant) -> None:
        for output in self._policy.drain(now):
            if isinstance(output, StartDial):
                self._start_dial(output.dial)
            elif isinstance(output, CheckKey):
                self._tasks.start(self._run_key_check, output.peer)
            elif waiters := self._waiters.pop(output.pair, None):
                waiters.notify()

    def _start_dial(self, dial: SharedDial) -> None:
        try:
            self._tasks.start(self._run_dial, dial)
        except (A2ALError, RuntimeError):  # the node is closed, or is not this thread's or this process's
            self._policy.handle_dial_ended(dial, None)  # or later callers would wait for it for ever
            raise

    async def _run_dial(self, dial: SharedDial) -> None:
        failure: A2ALError | None = None
        try:
            self._add(dial, await self._dialler.dial(dial.local, dial.peer, dial.at, two_way=True))
        except A2ALError as error:
            logger.info("%s", error)
            failure = error
        except anyio.get_cancelled_exc_class():
            failure = NodeClosed(f"The node closed while it was dialling {dial.peer}.")
            raise
        finally:
            self._policy.handle_dial_ended(dial, failure)
            self._quic.flush_soon()
            self._drain_policy(self._environment.now())

    def _add(self, dial: SharedDial, welcomed: Welcomed) -> None:
        connection = welcomed.connection
        peer = dial.peer
        if not self._policy.add(dial, connection):
            raise PeerUnreachable(f"{peer} answered, but {connection.failure}. Try again later.", peer)
        if self._dialler.is_introduced(peer):
            return  # it may be of another network, whose listings are not for ours
        with self._dht.act() as now:
            self._dht.machine.handle_listings(peer, welcomed.welcome.listings, connection.address, now)

    def _handle_streams_available(self, event: StreamsAvailable) -> None:
        now = self._environment.now()
        self._policy.handle_streams_available(event.connection, now)
        self._drain_policy(now)

    def _handle_closed(self, event: Closed) -> None:
        self._policy.handle_closed(event.connection)
        self._drain_policy(self._environment.now())
