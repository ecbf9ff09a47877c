"""`Node`, which has one port, one data folder and any number of agents."""

import os
import re
import ssl
from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from types import TracebackType
from typing import Self, final

import anyio.lowlevel

from a2al._base import arguments
from a2al._base.detached import DetachedBlock
from a2al._base.environment import current_environment
from a2al._base.errors import NodeClosed
from a2al._base.forks import EventLoopHandle, OwningProcess
from a2al._db.database import folder_of
from a2al._net.seeds import PUBLIC_NETWORK, Seeds, announced_addresses, chosen_hubs, chosen_mailboxes
from a2al._runtime.agent import Agent
from a2al._runtime.keys.identity import Identity
from a2al._runtime.objects.disk import user_path
from a2al._runtime.registry import AgentRegistry
from a2al._runtime.running import RunningNode, run_node
from a2al._runtime.startup import NodeServices, NodeSettings
from a2al._runtime.status import NodeStatus
from a2al.core.access import ANYONE, Anyone
from a2al.core.addresses import parse_address
from a2al.core.identity.aid import AID
from a2al.core.messages.mailbox_terms import MAILBOX_BYTES_DEFAULT, MailboxTerms
from a2al.core.network_key import NetworkKey
from a2al.transports import Transport, UDPTransport
from a2al.transports._turn_server import TurnServer, turn_servers


@final
class Node:
    """A full A2AL node: one UDP port, one data folder, and any number of agents.

    The node runs for the length of its `async with` block, and leaves nothing running afterwards. Outside the
    block, its methods and its agents' raise `NodeClosed`. A block that ends normally waits for the calls in
    progress, and gives queued messages time to leave. An exception closes the node at once.

    Entering the block raises `DataDirInUse` if another node has the data folder open, `StorageFailed` if the
    folder cannot be used, and `OSError` if the node cannot listen on its address.

    Args:
        data_dir: The folder in which the node keeps all that it must remember. It is made if need be. With
            None, nothing outlives the block, and so agents get new AIDs on every run.
        bootstrap: One seed or several, through which the node joins a network. Each is `host:port`,
            `dns:NAME` or `PUBLIC_NETWORK`. With none, this is the first node of a network of your own.
        network_key: A secret of at least 32 characters, which makes the network private. Only nodes with the
            same key can join it or read its traffic.
        listen: The `host:port` to listen on. An empty host means every interface. Port 0 means the port that
            the data folder last used, if that is free, and otherwise any.
        announce: One `host:port` or several, to publish in place of the addresses that would be detected.
        transport: What carries the node's datagrams. The default is `UDPTransport()`.
        turn: One TURN server or several, to relay through where there is no direct path.
        port_mapping: Whether to ask the router to forward the port.
        hubs: The URLs of the hubs to be called through, in place of those that would be found.
        serve_hub: Whether the node is itself a hub for others, on TCP at its port's number. A server's
            `SSLContext` makes that hub `wss`.
        mailboxes: The `host:port` of up to three nodes that keep the mail, room entries and files of this
            node's agents, both those for them and those from them. They are used ahead of strangers' nodes.
        mailbox_for: The agents for which this node is such a mailbox: an AID, several, or `ANYONE`.
        mailbox_bytes: How much it keeps for all of them together.
        shared: Whether other processes of this user's may open the folder too, and be the same node. All of
            them must pass it.
        shutdown_timeout: For how many seconds a clean close waits for the requests and file transfers that
            are in progress. An idle node closes at once.

    Raises:
        ValueError: An address, a URL or the key is not valid, `network_key` is given with `PUBLIC_NETWORK`,
            `serve_hub` is a client's context, `shared` has no `data_dir`, or the timeout is negative.
        InvalidAID: `mailbox_for` has something that is not an AID.
    """

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        *,
        bootstrap: str | Iterable[str] = (),
        network_key: str | None = None,
        listen: str = ":0",
        announce: str | Iterable[str] = (),
        transport: Transport | None = None,
        turn: TurnServer | str | Iterable[TurnServer | str] | None = (),
        port_mapping: bool = False,
        hubs: str | Iterable[str] = (),
        serve_hub: bool | ssl.SSLContext = True,
        mailboxes: str | Iterable[str] = (),
        mailbox_for: AID | str | Anyone | Iterable[AID | str | Anyone] = (),
        mailbox_bytes: int = MAILBOX_BYTES_DEFAULT,
        shared: bool = False,
        shutdown_timeout: float = 30,
    ) -> None:
        if arguments.flag(shared, "shared") and data_dir is None:
            raise ValueError("Processes share a node through its data folder. Give it a `data_dir`.")
        _check_serve_hub(serve_hub)
        if not isinstance(port_mapping, bool):
            raise TypeError(f"`port_mapping` is True or False, not {port_mapping!r:.80}.")
        if not isinstance(transport, Transport | None):
            raise TypeError(
                f"`transport` is an instance of a2al.transports.Transport, not {transport!r:.80}."
            )
        # `Node(":4121")` is an easy slip, and would otherwise make a folder of that name.
        if isinstance(data_dir, str) and re.fullmatch(r"|([\d.]*|localhost):\d+", data_dir):
            raise ValueError(f"`data_dir` is a folder or None, and {data_dir!r} is empty or an address.")
        seeds = Seeds(bootstrap)
        key = None if network_key is None else NetworkKey(network_key)
        if key and PUBLIC_NETWORK in seeds.given:
            raise ValueError(
                "The public network has no `network_key`. Leave it out, or give seeds of your own."
            )
        self._settings = NodeSettings(
            folder=folder_of(data_dir),
            seeds=seeds,
            listen=parse_address(listen),
            announce=announced_addresses(announce),
            transport=transport or UDPTransport(),
            environment=current_environment.get(),
            turn=turn_servers(turn),
            serve_hub=serve_hub,
            hubs=chosen_hubs(hubs),
            port_mapping=port_mapping,
            network_key=key,
            shutdown_timeout_s=arguments.seconds(shutdown_timeout, "shutdown_timeout"),
            mailboxes=chosen_mailboxes(mailboxes),
            mailbox_terms=_mailbox_terms(mailbox_for, mailbox_bytes),
            is_shared=shared,
        )
        self._process = OwningProcess()
        self._block: AbstractAsyncContextManager[None] | None = None  # `_run`, from when it is entered
        self._opened: RunningNode | None = None  # from when the node has finished opening
        self._detached: DetachedBlock | None = None  # if it was opened by `open`

    async def __aenter__(self) -> Self:
        if self._block is not None:
            self._process.check()
            raise RuntimeError("This node is open already.")
        self._process = OwningProcess()  # afresh, since a node may be made before a fork and opened after it
        self._loop = EventLoopHandle()
        self._block = self._run()
        try:
            await self._block.__aenter__()
        finally:
            if self._opened is None:  # it failed to open, and may be tried again
                self._block = None
        return self

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool | None:
        assert self._block is not None
        self._loop.resume_in_child()
        try:
            return await self._block.__aexit__(error_type, error, traceback)
        finally:
            self._block = None
            self._opened = None

    async def open(self) -> Self:
        """Open the node without a block, until `aclose` or the end of the event loop.

        It raises what entering the block does.

        Returns:
            This node.
        """
        if self._block is not None or self._is_detached:
            self._process.check()
            raise RuntimeError("This node is open already.")
        self._detached = DetachedBlock(self)
        await self._detached.enter()
        return self

    async def aclose(self) -> None:
        """Close a node that `open` has opened, as the normal end of a block does. Any task may call it.

        A node that is not open is no error. If the call is cancelled, the node closes at once. In one of
        the node's own handlers it only begins the close, which then waits for that handler.

        Raises:
            RuntimeError: The node was opened by `async with`, and closes when that block ends.
        """
        if self._detached and self._process.is_another:
            return
        if self._block is not None and not self._is_detached:
            raise RuntimeError("This node was opened by `async with`, and closes when that block ends.")
        if self._detached:
            await self._detached.leave()
        await anyio.lowlevel.checkpoint()

    @property
    def address(self) -> str:
        """The node's `host:port`, to give to another node as its `bootstrap`."""
        return self._running.address

    async def agent(self, name: str, *, identity: Identity | None = None) -> Agent:
        """Get the agent of this name, making it if the node has none.

        The node keeps the agent in its data folder, and keeps it published. If the seeds are up, others can
        call it as soon as this returns. Seeds that are down delay the return by two seconds at most.

        Args:
            name: What this node calls the agent, in 1 to 200 printable characters.
            identity: For a new agent, an existing identity to use in place of a new AID. For one that the
                node has, a newer key for the same AID, which it changes to as `Agent.rotate` would. With no
                data folder, an agent that is given one keeps its unfinished messages with other nodes, and
                gets them again in its next run.

        Returns:
            The agent.

        Raises:
            ValueError: The name is empty, too long or not printable.
            InvalidIdentity: The identity has expired, is dated ahead or has been superseded. Or its AID is
                not this agent's, or is on the node under another name.
            StorageFailed: The agent or its master key could not be saved.
        """
        await self._checkpoint()
        return await self._running.agent(name, identity)

    async def agents(self) -> list[Agent]:
        """List all of the node's agents, the oldest first."""
        await self._checkpoint()
        return await self._running.agents()

    async def remove_agent(self, name: str) -> None:
        """Stop an agent's service, withdraw its listings, and delete it from the node.

        Its operational keys, access rules, messages, contacts, rooms and copies of objects go with it. The
        file of its master key stays, since that may be the only copy.

        Args:
            name: The agent's name on this node.

        Raises:
            LookupError: The node has no agent of this name.
            StorageFailed: The change could not be saved.
        """
        await self._checkpoint()
        await self._running.remove_agent(name)

    async def backup(self, folder: str | os.PathLike[str]) -> None:
        """Copy the data folder as it is at one moment, while the node keeps running.

        A node can open the copy as its `data_dir`. It has the database, the master keys, and the node's own
        copies of objects. It lacks the files of yours that `objects` serves in place. Every key in it is
        unencrypted, so only its owner may read it.

        Args:
            folder: Where the copy goes, which is a new or empty folder. It appears only once it is whole.

        Raises:
            FileExistsError: `folder` exists, and is not an empty folder.
            ValueError: `folder` is inside the data folder.
            StorageFailed: The copy could not be written, or the node has no data folder.
        """
        await self._checkpoint()
        await self._running.back_up(user_path(folder, "folder"))

    async def status(self) -> NodeStatus:
        """Report the node's addresses, peers and connections, and why any peer was not reached."""
        await self._checkpoint()
        return await self._running.status()

    async def _checkpoint(self) -> None:
        """Let other tasks run, so that a loop over a method that answers from memory can be cancelled."""
        self._process.check()  # first, since a child forked from asyncio has no loop to yield to
        await anyio.lowlevel.checkpoint()

    @property
    def _is_detached(self) -> bool:
        return self._detached is not None and not self._detached.has_ended

    @property
    def _running(self) -> RunningNode:
        if self._opened is None:
            raise NodeClosed(
                "The node is not open. Use it inside `async with a2al.Node(...) as node`, "
                "or between `open()` and `aclose()`."
            )
        return self._opened

    @property
    def _registry(self) -> AgentRegistry:
        return self._running.registry

    @property
    def _services(self) -> NodeServices:
        return self._registry.node_services

    @asynccontextmanager
    async def _run(self) -> AsyncIterator[None]:
        """Open the node, run the user's block, and close the node."""
        with self._loop.not_inherited():
            run = _run_shared_node if self._settings.is_shared else run_node
            async with run(self._settings) as self._opened:
                yield


def _run_shared_node(settings: NodeSettings) -> AbstractAsyncContextManager[RunningNode]:
    from a2al._runtime.sharing.process import run_shared_node  # which most programs need not load

    return run_shared_node(settings)


def _mailbox_terms(served: AID | str | Anyone | Iterable[AID | str | Anyone], bytes_max: int) -> MailboxTerms:
    agents = [served] if isinstance(served, str | bytes) or not isinstance(served, Iterable) else list(served)
    if any(isinstance(agent, str) and (agent.lower() == "anyone" or "," in agent) for agent in agents):
        raise ValueError("`mailbox_for` takes an AID, a list of AIDs, or the constant `a2al.ANYONE`.")
    return MailboxTerms(
        aids=frozenset(AID(agent) for agent in agents if agent is not ANYONE),
        anyone=ANYONE in agents,
        bytes_max=arguments.whole(bytes_max, "mailbox_bytes"),
    )


def _check_serve_hub(serve_hub: object) -> None:
    if not isinstance(serve_hub, bool | ssl.SSLContext):
        raise TypeError(
            f"`serve_hub` is True, False or an SSLContext, not {serve_hub!r:.80}. "
            "A hub to use goes in `hubs`."
        )
    if isinstance(serve_hub, ssl.SSLContext) and serve_hub.protocol is ssl.PROTOCOL_TLS_CLIENT:
        raise ValueError(
            "`serve_hub` has a client's SSLContext. Use PROTOCOL_TLS_SERVER, and load a certificate."
        )
