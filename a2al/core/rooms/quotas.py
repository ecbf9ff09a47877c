"""How much of its holders' space one agent may take, with the entries and small files of all its rooms."""

from a2al.core.messages.mailbox import CHARGE_MIN_BYTES
from a2al.core.messages.pieces import piece_count

# What one agent's entries may take at holders. See `free_bytes`.
ORDINARY_BYTES_MAX = 8 * 2**20  # half of a sender's quota
MAILBOX_BYTES_MAX = 256 * 2**20  # at named mailboxes
# Small files have these besides. With the above, they stay within a holder's quotas for one sender.
MEMBER_FILE_BYTES_MAX = 7 * 2**19
AGENT_FILE_BYTES_MAX = 7 * 2**20
MAILBOX_FACTOR = 16  # by which both grow where a named mailbox keeps the files
ROUND_BYTES_MAX = 2**20  # for one member. No more is queued until that is stored


def free_bytes(to_member: int, to_anyone: int, *, has_mailbox: bool) -> int:
    """How much more may be left for a member, given what waits for it and for all.

    A member may have as much as stays free. So one alone gets half, which is half the quota of a pair too,
    and those that never come back cannot take it all.
    """
    free = (MAILBOX_BYTES_MAX if has_mailbox else ORDINARY_BYTES_MAX) - to_anyone
    return max((free - to_member) // 2, 0)


def free_file_bytes(to_member: int, to_anyone: int, *, has_mailbox: bool) -> int:
    """How much more may be left of the files of entries, each of which counts as its `file_charge`."""
    factor = MAILBOX_FACTOR if has_mailbox else 1
    return min(factor * MEMBER_FILE_BYTES_MAX - to_member, factor * AGENT_FILE_BYTES_MAX - to_anyone)


def file_charge(size: int) -> int:
    """At least what a file's pieces and their carrier take of a holder's quota."""
    return size + (piece_count(size) + 1) * CHARGE_MIN_BYTES
