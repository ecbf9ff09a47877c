"""The node: starting its loop, and ending both."""

import atexit
import threading
from contextlib import ExitStack
from typing import Any, Self, final

import a2al
from a2al.blocking._agent import Agent
from a2al.blocking._block import Block
from a2al.blocking._crew import join_handlers
from a2al.blocking._loop import Loop, check_may_block
from a2al.blocking._twin import Twin, mirror, parameters_of

_left_open: dict["Node", None] = {}


@final
class Node(Twin[a2al.Node]):
    agent = mirror(a2al.Node.agent, Agent)
    agents = mirror(a2al.Node.agents, list[Agent])
    remove_agent = mirror(a2al.Node.remove_agent)
    status = mirror(a2al.Node.status)

    @parameters_of(a2al.Node.__init__)
    def __init__(self, *args: Any, **options: Any) -> None:
        inner = a2al.Node(*args, **options)
        super().__init__(Loop(lambda: inner.address), inner)
        self._block: Block[a2al.Node] | None = None
        self._turn = threading.RLock()

    @property
    def address(self) -> str:
        async def read() -> str:
            return self._inner.address

        return self._loop.call(read)

    def open(self) -> Self:
        """Open the node without a `with` block, until `close` or the end of the program's main thread."""
        _left_open[self.__enter__()] = None
        return self

    def close(self) -> None:
        """Close the node, as the end of its block does. One that is not open is no error."""
        self.__exit__(None)

    def __enter__(self) -> Self:
        check_may_block()
        with self._turn:
            if self._block:
                raise RuntimeError("This node is open already.")
            self._loop = Loop(self._loop.check_node)
            try:
                self._loop.start()
                block = Block(self._loop, self._inner)
                block.__enter__()
                self._block = block
            finally:
                if not self._block:
                    self._loop.stop()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        check_may_block()
        with self._turn:
            block, loop = self._block, self._loop
            if not block:
                return
            try:
                block.__exit__(error_type)
            finally:
                self._block = None
                _left_open.pop(self, None)
                loop.stop()
        join_handlers(loop)


def _close_those_left_open() -> None:
    with ExitStack() as closing:
        for node in list(_left_open):
            closing.callback(node.close)


# `atexit` would be too late: by then Python has waited for the threads that wait on a node, and has shut
# down the executor that commits to its store. This is the hook that `concurrent.futures` uses for that.
getattr(threading, "_register_atexit", atexit.register)(_close_those_left_open)
