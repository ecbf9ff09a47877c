"""One caller's attempt to get a stream that the peer answers, and when it may be sent again."""

from attrs import define, frozen

from a2al.core.addresses import Address
from a2al.core.errors import A2ALError
from a2al.core.machine import Instant, Machine
from a2al.core.quic import withdrawal
from a2al.core.quic.connection import Connection, ConnectionPhase
from a2al.core.quic.control import StreamErrorCode
from a2al.core.quic.pool_policy import Pair, PoolPolicy, SharedDial, Traffic
from a2al.core.quic.stream import Stream
from a2al.core.quic.timeouts import ProgressTimeout
from a2al.core.quic.withdrawal import WithdrawalAnswer, WithdrawalVerdict

ATTEMPTS = 3  # streams for one request
ANSWER_TIMEOUT_S = 10.0  # without progress, of the request or of the answer
RESTART_WAIT_S = 5.0  # for which a peer that is restarting keeps a stream, before it says to try again
RESTARTS_MAX = 24  # such answers to one request, which do not count among its attempts


@frozen
class UseConnection:
    """Open a stream on this connection, write to it, and call `StreamRequest.handle_written`.

    Only if `is_withdrawable` may what is written be unsafe to repeat.
    """

    connection: Connection
    is_withdrawable: bool = False


@frozen
class StreamAccepted:
    """The stream is the one to use: the peer has answered on it, or no answer was due."""


@frozen
class StreamAbandoned:
    """Abort the stream, and drain the request again for the next attempt."""


@frozen
class AskToWithdraw:
    """Send this to the peer on another stream, and call `handle_withdrawal` or `handle_withdrawal_failed`."""

    request: bytes


@frozen
class DialFailed:
    """The request has failed, because the peer cannot be reached."""

    error: A2ALError


@frozen
class NeverAnswered:
    """The request has failed, because the peer answered none of its streams."""

    attempts: int
    reason: str


@frozen
class OutcomeUnknown:
    """The request has failed. The peer may have acted on it, so it is not sent again."""

    reason: str


RequestOutput = (
    UseConnection
    | StreamAccepted
    | StreamAbandoned
    | AskToWithdraw
    | DialFailed
    | NeverAnswered
    | OutcomeUnknown
)


@define
class _Attempt:
    """One stream of a request. With `runs_once`, what it carries must be withdrawn before it is repeated."""

    connection: Connection
    stream: Stream
    runs_once: bool
    sent_at: Instant
    is_answer_due: bool
    timeout: ProgressTimeout | None = None
    dial: SharedDial | None = None  # which was begun because of its silence
    is_withdrawn: bool = False
    why_not_withdrawn: str = ""


class StreamRequest(Machine[RequestOutput]):
    """The machine that gets one caller a stream which the peer answers, in up to `ATTEMPTS` tries.

    Silence is not death: a peer that has restarted ignores our old connection, but so does one whose event
    loop is busy. So on silence we dial again, and abandon the stream only if the new connection succeeds
    while the old one is still silent. The peer is then there, and no longer knows the old one.

    With `runs_once`, the caller has something to send that must not run twice. Where that is withdrawable,
    the stream is abandoned only if the peer has certainly not seen it, and never will.

    A drain gives at most one output. After none, drain it again on `PairChanged` while it has no stream, and
    otherwise on the stream's `StreamReady` or at `deadline`.
    """

    def __init__(
        self,
        policy: PoolPolicy,
        pair: Pair,
        traffic: Traffic,
        at: Address | None = None,
        *,
        runs_once: bool = False,
    ) -> None:
        self.pair = pair
        self.traffic = traffic
        self._policy = policy
        self._at = at
        self._runs_once = runs_once
        self._attempts = 0
        self._restarts = 0
        self._dial: SharedDial | None = None  # the one that the next attempt has waited for
        self._chosen: UseConnection | None = None  # for the latest attempt
        self._attempt: _Attempt | None = None

    @property
    def deadline(self) -> float | None:
        return self._attempt.timeout.deadline if self._attempt and self._attempt.timeout else None

    def handle_written(self, stream: Stream, now: Instant) -> None:
        """Take the new stream, before what is written on it has been sent. It may have nothing written."""
        chosen = self._chosen
        assert chosen is not None
        is_answer_due = stream.unsent > 0
        self._attempt = _Attempt(chosen.connection, stream, chosen.is_withdrawable, now, is_answer_due)

    def handle_withdrawal(self, answer: WithdrawalAnswer, source: Address, now: Instant) -> None:
        """Take the answer to `AskToWithdraw`, and the address that it came from."""
        attempt = self._attempt
        assert attempt is not None
        connection = attempt.connection
        attempt.is_withdrawn = withdrawal.is_withdrawn(
            answer,
            sent_s=withdrawal.elapsed_s(attempt.sent_at, now),
            alive_s=withdrawal.elapsed_s(connection._alive_at(), now),
            is_same_address=source == connection.address,
        )
        if answer.verdict is WithdrawalVerdict.SEEN:
            attempt.why_not_withdrawn = "It has got the request, but its answer has not come."
        elif not attempt.is_withdrawn:
            attempt.why_not_withdrawn = "The node that answers for it now cannot tell whether it did."
            connection.probe_path(now)  # so that we do not wait long for a node that has ended

    def handle_withdrawal_failed(self, reason: str) -> None:
        """`AskToWithdraw` has had no answer, for the reason that this sentence gives."""
        assert self._attempt is not None
        self._attempt.why_not_withdrawn = reason

    def drain(self, now: Instant) -> list[RequestOutput]:
        if self._attempt is not None:
            output = self._check_answer(self._attempt, now)
            if isinstance(output, StreamAccepted | StreamAbandoned):
                self._attempt.stream.set_awaited(False)
                self._attempt = None
        elif self._chosen is not None and self._attempts >= ATTEMPTS:
            output = NeverAnswered(self._attempts, self._chosen.connection.failure or "it was silent")
        else:
            output = self._find_connection(now)
        return [] if output is None else [output]

    def _find_connection(self, now: Instant) -> RequestOutput | None:
        policy = self._policy
        has_dialled = self._dial is not None and self._dial.is_done
        connection = policy._choose(self.pair, self.traffic, now, has_dialled=has_dialled)
        if connection is None:
            if self._dial and self._dial.error:
                return DialFailed(self._dial.error)
            if not policy._is_full(self.pair, self.traffic):
                self._dial = self._start_dial(now)
            return None
        if not connection.is_direct and policy._is_direct_path_due(self.pair, self.traffic, now):
            self._start_dial(now)
        self._attempts += 1
        self._dial = None
        identities = connection._identities
        is_withdrawable = self._runs_once and withdrawal.can_be_withdrawn(
            identities.peer_ticket, heard_s=withdrawal.elapsed_s(identities.now, now)
        )
        self._chosen = UseConnection(connection, is_withdrawable)
        return self._chosen

    def _check_answer(self, attempt: _Attempt, now: Instant) -> RequestOutput | None:
        connection = attempt.connection
        stream = attempt.stream
        if attempt.is_withdrawn:
            return StreamAbandoned()
        if stream.received or stream.ended or not attempt.is_answer_due:
            return StreamAccepted()
        if stream.read_fault:
            is_restarting = stream.read_fault.code == StreamErrorCode.RESTARTING and connection.is_two_way
            if is_restarting and self._restarts < RESTARTS_MAX:
                self._restarts += 1
                self._attempts -= 1
                return StreamAbandoned()
            # A reset on a living connection is an answer too. A fault that came with its death is not.
            is_living = connection._phase is not ConnectionPhase.CLOSED
            return StreamAccepted() if is_living else self._give_up(attempt)
        if attempt.timeout is None:
            attempt.timeout = ProgressTimeout(ANSWER_TIMEOUT_S, connection, stream, now.mono)
            stream.set_awaited(True)
        if not connection._is_silent or attempt.why_not_withdrawn:
            attempt.dial = None
        elif attempt.dial is None:
            attempt.dial = self._start_dial(now)
        elif attempt.dial.error and not self._policy._choose(self.pair, self.traffic, now, has_dialled=True):
            error = attempt.dial.error
            return OutcomeUnknown(str(error)) if attempt.runs_once else DialFailed(error)
        elif attempt.dial.is_done:
            return self._give_up(attempt)
        if not attempt.timeout.check(now.mono):
            self._policy._retire(connection)
            return self._give_up(attempt)
        return None

    def _give_up(self, attempt: _Attempt) -> RequestOutput:
        """Abandon a stream that has had no answer, or first make sure that it is safe to."""
        connection = attempt.connection
        if not attempt.runs_once or not attempt.stream.sent or connection._was_never_seen(attempt.stream):
            return StreamAbandoned()
        if attempt.why_not_withdrawn:
            return OutcomeUnknown(attempt.why_not_withdrawn)
        return AskToWithdraw(withdrawal.write_request(connection._identities.peer_ticket, attempt.stream.id))

    def _start_dial(self, now: Instant) -> SharedDial:
        return self._policy.dial(self.pair, self.traffic, self._at, now)
