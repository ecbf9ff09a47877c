"""`check_transport`, which tests that a transport keeps the rules of the `Transport` interface."""

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from random import Random
from typing import NamedTuple

import anyio

from a2al import Node, PeerStream
from a2al._base import arguments
from a2al._base.concurrency import open_tasks
from a2al.core.addresses import Address, Scope, as_ip, parse_address, scope
from a2al.core.quic.engine.engine import LARGE_DATAGRAM_BYTES
from a2al.transports import Transport

Pair = tuple[Transport, Transport]
MakePair = Callable[[], Pair | Awaitable[Pair]]

TIMEOUT_S = 10.0
WAIT_S = 0.1  # for a datagram before it is sent again, and for what must not happen
DATAGRAM_SIZES = (1, 2, 100, 1200, 1280, 1280, 1500)
FLOOD_BATCHES = 100
FLOOD_BATCH_DATAGRAMS = 50
FLOOD_DATAGRAM = bytes(1280)
STREAM_BYTES = 2**20


class _Endpoint(NamedTuple):
    """An open transport, and an address at which the other one reaches it."""

    transport: Transport
    address: Address


async def check_transport(make_pair: MakePair, *, listen: str = "127.0.0.1:0") -> None:
    """Check that a transport of your own keeps the rules of `a2al.transports.Transport`.

    It sends datagrams of many sizes both ways, a flood, and some to an address that has closed. Then it runs
    two nodes over the transport, and echoes a megabyte between them. A few datagrams may be lost.

    Args:
        make_pair: A function, which may be async, that returns two new transports which reach each other
            once they are opened. It is called three times.
        listen: The `host:port` at which each transport is opened.

    Raises:
        AssertionError: The transport broke a rule, which the message names.
        ValueError: `listen` is not `host:port`.
    """
    arguments.function(make_pair, "make_pair")
    parse_address(listen)
    with _rule("`open` must be an async context manager that opens and closes promptly", 6 * TIMEOUT_S):
        await _check_datagrams(make_pair, listen)
    with _rule("a transport must open again after it has closed", 2 * TIMEOUT_S):
        await _check_absent_peer(make_pair, listen)
    with _rule("two nodes must meet over it and echo a megabyte", 3 * TIMEOUT_S):
        await _check_nodes(await _new_pair(make_pair), listen)


def _require(condition: object, rule: str) -> None:
    if not condition:
        raise AssertionError(f"The transport fails: {rule}.")


@contextmanager
def _rule(rule: str, timeout_s: float = TIMEOUT_S) -> Iterator[None]:
    """Report any error in the block, or its taking too long, as a breach of this rule."""
    try:
        with anyio.fail_after(timeout_s):
            yield
    except AssertionError:
        raise
    except Exception as error:
        raise AssertionError(f"The transport fails: {rule}. It ended in {error!r}.") from error


async def _new_pair(make_pair: MakePair) -> Pair:
    pair = make_pair()
    return await pair if inspect.isawaitable(pair) else pair


@asynccontextmanager
async def _open(transport: Transport, listen: str) -> AsyncIterator[_Endpoint]:
    failure = None
    async with transport.open(parse_address(listen)) as address:
        try:
            _require(
                _is_bound_address(address),
                f"`open` must give (ip, port), with a canonical IP and a real port, not {address!r}",
            )
            host, port = address
            hosts = transport.local_hosts() if scope(host) is Scope.NOWHERE else [host]
            _require(hosts, "one that listens on every interface must have `local_hosts`")
            yield _Endpoint(transport, (hosts[0], port))
        except AssertionError as error:
            failure = error  # raised outside, or a task group of the transport's would wrap it
    if failure:
        raise failure


def _is_bound_address(address: Address) -> bool:
    if not isinstance(address, tuple) or [type(part) for part in address] != [str, int]:
        return False
    host, port = address
    return as_ip(host) == host and 0 < port < 65536


async def _check_datagrams(make_pair: MakePair, listen: str) -> None:
    first, second = await _new_pair(make_pair)
    async with _open(first, listen) as one, _open(second, listen) as other:
        _require(
            one.address != other.address,
            f"two transports must have two addresses, and both have {one.address}",
        )
        with _rule("`receive` must wait while nothing has come, and let itself be cancelled"):
            await _check_waiting(one.transport)
        with _rule("`changed` must wait for a change"), anyio.move_on_after(WAIT_S):
            for _ in range(3):
                await one.transport.changed()
            _require(False, "`changed` must wait for a change")
        for sender, receiver in ((one, other), (other, one)):
            with _rule(
                "datagrams of 1 to 1,500 bytes, or to 32,000 if it `carries_large`, "
                "must arrive whole and apart, with their sender's address"
            ):
                await _check_delivery(sender, receiver)
        with _rule("`send` must take a flood without waiting or raising, and the transport must recover"):
            for _ in range(FLOOD_BATCHES):
                one.transport.send([FLOOD_DATAGRAM] * FLOOD_BATCH_DATAGRAMS, other.address)
            await _check_yielding(other.transport)
            await _check_delivery(one, other, noise=FLOOD_DATAGRAM)


async def _check_yielding(transport: Transport) -> None:
    """Check that `receive` yields even with datagrams waiting, or it would starve every other task."""
    await anyio.sleep(WAIT_S)
    with anyio.CancelScope() as cancelled:
        cancelled.cancel()
        await transport.receive()
    _require(
        cancelled.cancelled_caught, "`receive` must let other tasks run, even when datagrams are waiting"
    )


async def _check_waiting(transport: Transport) -> None:
    with anyio.move_on_after(WAIT_S):
        for _ in range(100):
            _require(not await transport.receive(), "`receive` must give nothing that was not sent")
        _require(False, "`receive` must wait while nothing has come")


async def _check_delivery(sender: _Endpoint, receiver: _Endpoint, noise: bytes = b"") -> None:
    """Send datagrams of each size until all have arrived. `noise` is what was sent before, if anything."""
    random = Random(repr((sender.address, noise)))  # so that each check sends other bytes
    sizes = list(DATAGRAM_SIZES)
    if sender.transport.carries_large(receiver.address):
        sizes.append(LARGE_DATAGRAM_BYTES)
    sent = [random.randbytes(size) for size in sizes]
    missing = set(sent)
    while missing:
        result = sender.transport.send([one for one in sent if one in missing], receiver.address)
        if inspect.iscoroutine(result):
            result.close()
            _require(False, "`send` must be a plain method, not an async one")
        with anyio.move_on_after(WAIT_S):
            while missing:
                for datagrams, source in await receiver.transport.receive():
                    _require(
                        source == sender.address,
                        f"a datagram from {sender.address} was said to be from {source!r}",
                    )
                    _require(all(type(one) is bytes for one in datagrams), "datagrams must be `bytes`")
                    if not noise:  # or else repeats from an earlier check may still come
                        _require(
                            set(datagrams) <= set(sent),
                            "datagrams must arrive whole and apart, and one came altered",
                        )
                    missing -= set(datagrams)


async def _check_absent_peer(make_pair: MakePair, listen: str) -> None:
    one, other = await _new_pair(make_pair)
    async with _open(one, listen):
        async with _open(other, listen) as closed:
            pass
        with _rule("what is sent to an address that has closed must be dropped, with no error then or later"):
            for _ in range(2):
                one.send([b"anyone?"], closed.address)
                await _check_waiting(one)
    async with _open(one, listen):
        pass


async def _check_nodes(pair: Pair, listen: str) -> None:
    async def echo(stream: PeerStream) -> None:
        async for data in stream:
            await stream.send(data)

    one, other = pair
    async with (
        Node(listen=listen, transport=one) as first,
        Node(listen=listen, transport=other, bootstrap=first.address) as second,
    ):
        bob = await first.agent("bob")
        alice = await second.agent("alice")
        await bob.access.allow(alice.aid)
        await bob.serve_streams(echo)
        await alice.wait_for(bob.aid)
        sent = Random(0).randbytes(STREAM_BYTES)
        echoed = b""
        async with await alice.connect(bob.aid) as stream, open_tasks() as tasks:
            tasks.start(stream.send, sent)
            while len(echoed) < len(sent):
                echoed += await stream.receive()
        _require(echoed == sent, "a stream between two nodes must arrive as it was sent")
