"""One process's part in a shared node: staying linked to the owner, becoming it when it ends, and leaving."""

import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from copy import copy
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel

from a2al._base.concurrency import BackgroundTasks, Notifier, open_tasks
from a2al._base.errors import DataDirInUse
from a2al._runtime.running import RunningNode, winding_down
from a2al._runtime.service.service import stop_all
from a2al._runtime.sharing import link as frames
from a2al._runtime.sharing.client import OwnerClient
from a2al._runtime.sharing.folder import ProcessFolder
from a2al._runtime.sharing.link import Link
from a2al._runtime.sharing.owner import open_owner
from a2al._runtime.sharing.proxies import make_proxy
from a2al._runtime.sharing.references import SESSION, Reference
from a2al._runtime.sharing.state import given_options, with_options
from a2al._runtime.startup import NodeSettings
from a2al.core.errors import A2ALError
from a2al.transports._local import LocalSocket

OWNER_CHECK_S = 0.02  # while the owner is starting or ending
LEAVER_DELAY_S = 0.1  # so that a process which is staying takes over, if there is one
TAKEOVER_RETRY_S = 1.0
OWNER_TIMEOUT_S = 120.0  # for an owner that cannot be linked to
LEAVE_TIMEOUT_S = 10.0  # for an owner that does not answer a process which leaves

logger = logging.getLogger("a2al.sharing")


class SharedProcess:
    """This process as one of those that share a node. It keeps `client` linked to whichever is the owner."""

    def __init__(self, settings: NodeSettings, folder: ProcessFolder, tasks: BackgroundTasks) -> None:
        self.client = OwnerClient(settings.environment, tasks)
        self._tasks = tasks
        self._settings = settings
        self._folder = folder
        self._has_owners_lock = False
        self._inherited: dict[str, Any] = {}  # the options of the last owner
        self._has_joined = False
        self._failure: Exception | None = None  # why it could not join
        self._changed = Notifier()
        # Apps that shut down after a cancellation may still use the node, so only `end` cancels this.
        self._scope = anyio.CancelScope(shield=True)

    async def wait_until_joined(self) -> None:
        while not self._has_joined and not self._failure:
            with anyio.move_on_after(OWNER_TIMEOUT_S) as waiting:
                await self._changed.wait()
            if waiting.cancelled_caught and not self._has_owners_lock:
                raise DataDirInUse(
                    f"The processes that share {self._settings.folder} have not let this one join in "
                    f"{OWNER_TIMEOUT_S:.0f} s. They are stuck, or run another version of a2al-node or Python."
                )
        if self._failure:
            raise self._failure

    async def stop_serving(self, grace_s: float) -> None:
        """Stop this process's services, and let no new one start."""
        self._tasks.closing = True
        if self.client.owner and grace_s:
            self.client.owner.admission.begin_leaving(anyio.current_time() + grace_s)
        await stop_all([*self.client.services, self.client.consumers], grace_s)

    async def leave(self, deadline: float) -> None:
        """Go once the owner has let us. If that is us, by now, hand over or close the node."""
        with anyio.move_on_after(LEAVE_TIMEOUT_S), suppress(A2ALError, OSError):
            await self.client.call(SESSION, "leave")
        if self.client.owner:
            await self.client.owner.leave(deadline)

    def end(self) -> None:
        self._scope.cancel()

    async def keep_linked(self) -> None:
        """Stay linked to the owner, and become it when there is none, until `end`."""
        try:
            with self._scope:
                while not self._tasks.process.is_another and not self._failure:
                    try:
                        await self._link_to_owner()
                    except _CannotJoin as failure:
                        await self._handle_failure(failure.error)
        finally:
            self.client.close()

    async def _link_to_owner(self) -> None:
        """Find the owner or become it, and return when the link has ended."""
        async with AsyncExitStack() as stack:
            try:
                socket = await self._find_owner(stack)
                stack.callback(socket.close)
                self._folder.enter()
            except (A2ALError, OSError) as error:
                raise _CannotJoin(error) from error
            await self._run_link(Link(socket))
            if not self._has_joined:
                self._folder.leave()

    async def _find_owner(self, stack: AsyncExitStack) -> LocalSocket:
        if self._tasks.closing:
            await anyio.sleep(LEAVER_DELAY_S)
        while True:
            # A newcomer does not know the node's options, so it leaves a takeover to those that do.
            may_own = self._has_joined or not self._folder.live_processes()
            if may_own and (lock := self._folder.try_to_own()):
                stack.callback(lock.release)
                await stack.enter_async_context(self._owning())
            with suppress(FileNotFoundError, ConnectionError, BlockingIOError):
                return LocalSocket.connect(self._folder.socket)
            await anyio.sleep(OWNER_CHECK_S)

    @asynccontextmanager
    async def _owning(self) -> AsyncIterator[None]:
        settings = with_options(self._settings, self._inherited)
        self._has_owners_lock = True
        try:
            async with open_owner(settings, self._folder, self.client.handlers) as self.client.owner:
                logger.info("This process now owns the node in %s.", settings.folder)
                yield
        finally:
            self._has_owners_lock = False
            self.client.owner = None

    async def _handle_failure(self, error: Exception) -> None:
        if not self._has_joined:
            self._failure = error
            self._changed.notify()
            return
        logger.error("The shared node has no owner, and this process cannot become it. %s", error)
        self.client.calls.fail_all(partial(copy, error))
        await anyio.sleep(TAKEOVER_RETRY_S)

    async def _run_link(self, link: Link) -> None:
        self.client.handle_linked(link, self._folder.process)
        try:
            await link.run(self._handle_frame)
        finally:
            self.client.handle_unlinked()

    def _handle_frame(self, frame: frames.FromOwner) -> None:
        if isinstance(frame, frames.Welcome):
            self._handle_welcome(frame)
        else:
            self.client.handle_frame(frame)

    def _handle_welcome(self, welcome: frames.Welcome) -> None:
        self._inherited = welcome.options
        if not self._has_joined:
            self._check_options(welcome.options)
        self.client.handle_frame(welcome.state)
        self._has_joined = True
        self._changed.notify()

    def _check_options(self, in_force: dict[str, Any]) -> None:
        folder = self._settings.folder
        own = given_options(self._settings)
        different = sorted(name for name, value in own.items() if value != in_force.get(name))
        if "network_key" in different:
            self._failure = DataDirInUse(
                f"The node in {folder} is open without this `network_key`. Stop all its processes first."
            )
        elif different:
            logger.warning(
                "The node in %s is open with another `%s`. This process's applies only once it takes over.",
                folder,
                "` and `".join(different).replace("seeds", "bootstrap"),
            )


class _CannotJoin(Exception):
    """This process could neither link to an owner nor become one."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@asynccontextmanager
async def run_shared_node(settings: NodeSettings) -> AsyncIterator[RunningNode]:
    """Join a shared node, and leave it gracefully if the block ends normally."""
    assert settings.folder is not None
    folder = ProcessFolder(settings.folder)
    async with AsyncExitStack() as stack:
        stack.callback(folder.leave)
        tasks = await stack.enter_async_context(open_tasks())
        shared = SharedProcess(settings, folder, tasks)
        stack.callback(shared.end)
        tasks.start(shared.keep_linked)
        await shared.wait_until_joined()
        async with winding_down(settings, shared.stop_serving, shared.leave):
            yield make_proxy(shared.client, Reference(RunningNode))
