"""When a large file is next offered to a mailbox, and to which."""

import math
from collections.abc import Iterable, Sequence

from a2al.core.addresses import Address
from a2al.core.backoff import Backoff

HEAD_START_S = 5.0  # for a running recipient to begin its fetch, which makes the upload needless
UPLOAD_BACKOFF = Backoff(first_s=2, max_s=600)
RESUME_WINDOW_S = 60.0  # since the last progress, in which failed attempts are repeated quickly
RESUME_DELAY_S = 0.5
FIRST_CHECK_S = 60.0  # after a start, before a mailbox is asked whether it still has a file
CHECK_INTERVAL_S = 3600.0
LOST_AFTER_FAILURES = 8  # in a row, which take over four minutes, and so outlast a mailbox's restart


class UploadSchedule:
    """The times of one upload's attempts. Each `now` is monotonic.

    Attributes:
        due_at: When the next round of attempts is due.
    """

    def __init__(self, now: float, *, is_stored: bool) -> None:
        self.due_at = now + (FIRST_CHECK_S if is_stored else HEAD_START_S)
        self._has_head_start = not is_stored
        self._failures = 0
        self._progress_at = -math.inf
        self._furthest: dict[Address, int] = {}

    @property
    def has_failed_for_long(self) -> bool:
        return self._failures >= LOST_AFTER_FAILURES

    def is_resuming(self, now: float) -> bool:
        """Whether the upload has made progress so lately that a closing node should wait for it."""
        return now < self._progress_at + RESUME_WINDOW_S

    def handle_recipient_away(self, now: float) -> None:
        if self._has_head_start:
            self.hurry(now)

    def hurry(self, now: float) -> None:
        self._has_head_start = False
        self.due_at = min(self.due_at, now)

    def handle_sent(self, mailbox: Address, offset: int, now: float) -> None:
        """Bytes have been sent up to this offset. To send the same ones again is no progress."""
        if offset > self._furthest.get(mailbox, 0):
            self._furthest[mailbox] = offset
            self._progress_at = now
            self._failures = 0

    def furthest(self, mailbox: Address) -> int:
        return self._furthest.get(mailbox, 0)

    def handle_failed(self, now: float) -> None:
        """No mailbox has taken the whole file in a round."""
        self._has_head_start = False
        if self.is_resuming(now):
            self.due_at = now + RESUME_DELAY_S
        else:
            self.due_at = now + UPLOAD_BACKOFF.delay_s(self._failures)
            self._failures += 1

    def begin_again(self, now: float) -> None:
        """The mailbox that had the file is given up, so the others are to be tried at once."""
        self._failures = 0
        self.hurry(now)

    def handle_stored(self, now: float) -> None:
        self._has_head_start = False
        self._failures = 0
        self._progress_at = -math.inf
        self._furthest = {}
        self.due_at = now + CHECK_INTERVAL_S


def in_order(tried: Sequence[Address], named: Iterable[Address]) -> list[Address]:
    """Order the mailboxes that are named now, with the one that was last begun at first."""
    return sorted(dict.fromkeys(named), key=lambda address: address not in tried[:1])
