"""A disk that takes time, fails writes, and stops at a crash."""

import errno
import sqlite3
from collections.abc import Callable
from random import Random
from typing import TypeVar

import anyio

from a2al._base.environment import Worker

T = TypeVar("T")


class _WriteFailed(sqlite3.OperationalError, OSError):
    """It is what either a commit or a file's write would raise."""


class Disk(Worker):
    """A write lands half way through its time, so a crash may come before it, or before its answer."""

    def __init__(self, random: Random) -> None:
        self.failure_rate = 0.0
        self.slowest_s = 0.002
        self.is_off = False
        self._random = random

    async def write(self, work: Callable[[], T]) -> T:
        half_s = self._random.random() * self.slowest_s / 2
        with anyio.CancelScope(shield=True):
            await anyio.sleep(half_s)
            if self.is_off or self._random.random() < self.failure_rate:
                raise _WriteFailed(errno.EIO, "disk I/O error")
            result = work()
            await anyio.sleep(half_s)
        return result
