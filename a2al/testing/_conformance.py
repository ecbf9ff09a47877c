"""The check that a transport keeps its side of the interface."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from random import Random

import anyio

from a2al import Node, PeerStream
from a2al._base import arguments
from a2al._base.concurrency import open_tasks
from a2al.core.addresses import Address, Scope, as_ip, parse_address, scope
from a2al.core.quic.engine.engine import LARGE_DATAGRAM_BYTES
from a2al.transports import Transport

Pair = tuple[Transport, Transport]
MakePair = Callable[[], Pair | Awaitable[Pair]]

PATIENCE_S = 10.0
RESEND_S = 0.1
SIZES = (1, 2, 100, 1200, 1280, 1280, 1500)
FLOOD = 5000
STREAM_BYTES = 2**20


async def check_transport(make_pair: MakePair, *, listen: str = "127.0.0.1:0") -> None:
    """Raise `AssertionError`, naming the rule, unless the transports work. They may lose a few datagrams.

    `make_pair` may be async. Each call gives two new transports that, opened at `listen`, reach each other.
    """
    arguments.function(make_pair, "make_pair")
    parse_address(listen)
    with _rule("`open` must be an async context manager that opens and closes promptly", 6 * PATIENCE_S):
        await _check_datagrams(make_pair, listen)
    with _rule("a transport must open again after it has closed", 2 * PATIENCE_S):
        await _check_absent_peer(make_pair, listen)
    with _rule("two nodes must meet over it and echo a megabyte", 3 * PATIENCE_S):
        await _check_nodes(await _made(make_pair), listen)


def _require(condition: object, rule: str) -> None:
    if not condition:
        raise AssertionError(f"The transport fails: {rule}.")


@contextmanager
def _rule(rule: str, patience_s: float = PATIENCE_S) -> Iterator[None]:
    try:
        with anyio.fail_after(patience_s):
            yield
    except AssertionError:
        raise
    except Exception as error:
        raise AssertionError(f"The transport fails: {rule}. It ended in {error!r}.") from error


async def _made(make_pair: MakePair) -> Pair:
    pair = make_pair()
    return await pair if inspect.isawaitable(pair) else pair


@asynccontextmanager
async def _open(transport: Transport, listen: str) -> AsyncIterator[tuple[Transport, Address]]:
    failure = None
    async with transport.open(parse_address(listen)) as address:
        try:
            is_address = isinstance(address, tuple) and list(map(type, address)) == [str, int]
            _require(
                is_address and as_ip(address[0]) == address[0] and 0 < address[1] < 65536,
                f"`open` must give (ip, port), with a canonical IP and a real port, not {address!r}",
            )
            hosts = transport.local_hosts() if scope(address[0]) is Scope.NOWHERE else [address[0]]
            _require(hosts, "one that listens on every interface must have `local_hosts`")
            yield transport, (hosts[0], address[1])
        except AssertionError as error:  # or a task group of the transport's would wrap it
            failure = error
    if failure:
        raise failure


@asynccontextmanager
async def _opened(make_pair: MakePair, listen: str) -> AsyncIterator[list[tuple[Transport, Address]]]:
    one, other = await _made(make_pair)
    async with _open(one, listen) as first, _open(other, listen) as second:
        yield [first, second]


async def _check_datagrams(make_pair: MakePair, listen: str) -> None:
    async with _opened(make_pair, listen) as ((one, here), (other, there)):
        _require(here != there, f"two transports must have two addresses, and both have {here}")
        with _rule("`receive` must wait while nothing has come, and let itself be cancelled"):
            await _check_waiting(one)
        with _rule("`changed` must wait for a change"), anyio.move_on_after(RESEND_S):
            for _ in range(3):
                await one.changed()
            _require(False, "`changed` must wait for a change")
        for ends in ((one, here, other, there), (other, there, one, here)):
            with _rule(
                "datagrams of 1 to 1,500 bytes, or to 32,000 if it `carries_large`, "
                "must arrive whole and apart, with their sender's address"
            ):
                await _check_delivery(*ends)
        with _rule("`send` must take a flood without waiting or raising, and the transport must recover"):
            for _ in range(FLOOD // 50):
                one.send([bytes(1280)] * 50, there)
            await _check_yielding(other)
            await _check_delivery(one, here, other, there, noise=bytes(1280))


async def _check_yielding(transport: Transport) -> None:
    """With datagrams waiting, one that never yields would starve every other task."""
    await anyio.sleep(RESEND_S)
    with anyio.CancelScope() as cancelled:
        cancelled.cancel()
        await transport.receive()
    _require(
        cancelled.cancelled_caught, "`receive` must let other tasks run, even when datagrams are waiting"
    )


async def _check_waiting(transport: Transport) -> None:
    with anyio.move_on_after(RESEND_S):
        for _ in range(100):
            _require(not await transport.receive(), "`receive` must give nothing that was not sent")
        _require(False, "`receive` must wait while nothing has come")


async def _check_delivery(
    sender: Transport, source: Address, receiver: Transport, destination: Address, noise: bytes = b""
) -> None:
    random = Random(repr((source, noise)))
    sizes = [*SIZES, LARGE_DATAGRAM_BYTES] if sender.carries_large(destination) else SIZES
    sent = [random.randbytes(size) for size in sizes]
    missing = set(sent)
    while missing:
        result = sender.send([datagram for datagram in sent if datagram in missing], destination)
        if inspect.iscoroutine(result):
            result.close()
            _require(False, "`send` must be a plain method, not an async one")
        with anyio.move_on_after(RESEND_S):
            while missing:
                for datagrams, seen_as in await receiver.receive():
                    _require(seen_as == source, f"a datagram from {source} was said to be from {seen_as!r}")
                    _require(
                        all(type(datagram) is bytes for datagram in datagrams), "datagrams must be `bytes`"
                    )
                    # Repeats from an earlier check may still come.
                    altered = not noise and set(datagrams) - set(sent)
                    _require(not altered, "datagrams must arrive whole and apart, and one came altered")
                    missing -= set(datagrams)


async def _check_absent_peer(make_pair: MakePair, listen: str) -> None:
    one, other = await _made(make_pair)
    async with _open(one, listen):
        async with _open(other, listen) as (_, gone):
            pass
        with _rule("what is sent to an address that has closed must be dropped, with no error then or later"):
            for _ in range(2):
                one.send([b"anyone?"], gone)
                await _check_waiting(one)
    async with _open(one, listen):
        pass


async def _check_nodes(pair: Pair, listen: str) -> None:
    async def echo(stream: PeerStream) -> None:
        async for data in stream:
            await stream.send(data)

    async with (
        Node(listen=listen, transport=pair[0]) as first,
        Node(listen=listen, transport=pair[1], bootstrap=first.address) as second,
    ):
        bob, alice = await first.agent("bob"), await second.agent("alice")
        await bob.access.allow(alice.aid)
        await bob.serve_streams(echo)
        await alice.wait_for(bob.aid)
        sent, echoed = Random(0).randbytes(STREAM_BYTES), b""
        async with await alice.connect(bob.aid) as stream, open_tasks() as tasks:
            tasks.start(stream.send, sent)
            while len(echoed) < len(sent):
                echoed += await stream.receive()
        _require(echoed == sent, "a stream between two nodes must arrive as it was sent")
