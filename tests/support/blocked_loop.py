"""Blocking the event loop, in virtual time."""

import asyncio

import sniffio
import trio


def block_the_loop(seconds):
    """Let virtual time pass with no task running, as a synchronous call does."""
    if sniffio.current_async_library() == "trio":
        trio.lowlevel.current_clock().jump(seconds)
    else:
        asyncio.get_running_loop()._jumping_selector.now += seconds
