"""Running one of our programs in another process, and measuring the memory of any process."""

import ctypes
import gc
import signal
import sys
from pathlib import Path

import anyio
from anyio.streams.buffered import BufferedByteReceiveStream

from tests.support.agents import until


def release_free_memory():
    """Otherwise what earlier tests freed would be used again, and hide this process's growth."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def resident_mb(pid="self", field="VmRSS"):
    """MB is a million bytes. The field `VmHWM` gives the peak."""
    line = next(
        line for line in Path(f"/proc/{pid}/status").read_text().splitlines() if line.startswith(field)
    )
    return int(line.split()[1]) * 1024 / 1e6


class Process:
    """A module of `tests.support.procs` as a process, and what all its lives have reported."""

    def __init__(self, group, module, *arguments):
        self._module = f"tests.support.procs.{module}"
        self._group, self._arguments, self.log = group, [str(argument) for argument in arguments], []
        self._process = None

    def numbers(self, word):
        return [number for said, number in self.log if said == word]

    async def start(self, *more):
        command, lives = [sys.executable, "-m", self._module], len(self.numbers("ready"))
        self._process = await anyio.open_process([*command, *self._arguments, *map(str, more)], stderr=None)
        self._ended = anyio.Event()
        self._group.start_soon(self._listen)
        await until(lambda: len(self.numbers("ready")) > lives)

    def growth_mb(self):
        """The peak of its memory, over what it had when it was ready."""
        return resident_mb(self._process.pid, "VmHWM") - self._idle_mb

    async def kill(self):
        self._process.kill()
        await self._ended.wait()
        assert self._process.returncode == -signal.SIGKILL

    def kill_if_running(self):
        if self._process and self._process.returncode is None:
            self._process.kill()

    async def _listen(self):
        async with self._process:
            lines = BufferedByteReceiveStream(self._process.stdout)
            try:
                while True:
                    word, number = (await lines.receive_until(b"\n", 100)).split()
                    if word == b"ready":
                        self._idle_mb = resident_mb(self._process.pid)
                    self.log.append((word.decode(), int(number)))
            except anyio.IncompleteRead:
                await self._process.wait()
        self._ended.set()
