"""Lowering the library's quotas for the length of a simulation, so that a few messages fill them."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

from a2al.core.messages import intake, mailbox

QUOTA_BYTES = 20_000  # room for one of the largest messages that a simulation sends


@contextmanager
def small_inboxes(counts: Counter[str]) -> Iterator[None]:
    def counted(view: intake.IntakeFacts, size: int) -> bool:
        fits = has_space(view, size)
        counts["refusals by a full inbox"] += not fits
        return fits

    has_space = intake._has_space
    with patch.object(intake, "SENDER_BYTES_MAX", QUOTA_BYTES), patch.object(intake, "_has_space", counted):
        yield


@contextmanager
def small_mailboxes() -> Iterator[None]:
    with patch.object(mailbox, "SENDER_BYTES_MAX", QUOTA_BYTES):
        yield
