"""Telling this user's connections from those of the machine's other users, in each system's way."""

import socket
import struct
from contextlib import contextmanager

import anyio
import psutil
import pytest
from psutil import net_connections

from a2al.transports import _socket_owner
from a2al.transports._socket_owner import is_own_user
from tests.support.agents import until
from tests.support.other_user import other_user

pytestmark = [pytest.mark.anyio, pytest.mark.sealed]


@pytest.fixture(params=["linux", "windows", "macos"])
def environment(request, monkeypatch):
    """Take away the means that the system lacks. What is left runs for real."""

    def deny(kind):
        raise psutil.AccessDenied

    if request.param == "linux":
        monkeypatch.setattr(_socket_owner, "_search_processes", lambda ends: False)
    else:
        monkeypatch.setattr(_socket_owner, "_ask_linux", lambda ends: None)
    if request.param == "macos":
        monkeypatch.setattr(psutil, "net_connections", deny)


@contextmanager
def connection(listen="127.0.0.1", dial="127.0.0.1"):
    family = socket.AF_INET6 if ":" in listen else socket.AF_INET
    with (
        socket.create_server((listen, 0), family=family, dualstack_ipv6=listen == "::") as listener,
        socket.create_connection((dial, listener.getsockname()[1])) as client,
        listener.accept()[0] as accepted,
    ):
        yield client, accepted


@pytest.mark.slow
async def test_our_own_connection_is_known_in_every_family_and_when_half_closed(environment):
    for listen, dial in [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.1", "::ffff:127.0.0.1"),
        ("::", "127.0.0.1"),
        ("::1", "::1"),
    ]:
        with connection(listen, dial) as (client, accepted):
            assert await is_own_user(accepted)
            client.shutdown(socket.SHUT_WR)
            assert await is_own_user(accepted)


@pytest.mark.slow
async def test_a_connection_that_was_reset_is_nobodys(environment):
    with connection() as (client, accepted):
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        client.close()
        assert not await is_own_user(accepted)


@pytest.mark.slow
async def test_another_users_connection_is_not_ours_even_once_it_has_closed(environment):
    async def judge():
        await anyio.wait_readable(listener)
        with listener.accept()[0] as accepted:
            await anyio.wait_readable(accepted)
            accepted.recv(100)
            verdicts.append(await is_own_user(accepted))
            accepted.send(b"bye")
            await gone.wait()
            # Once its close is acknowledged, Linux lists that socket as root's.
            closed = accepted.getpeername(), psutil.CONN_FIN_WAIT2
            await until(lambda: closed in [(one.laddr, one.status) for one in net_connections("tcp4")])
            verdicts.append(await is_own_user(accepted))

    as_other_user = other_user()
    verdicts, gone = [], anyio.Event()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with anyio.create_task_group() as group:
            group.start_soon(judge)
            await anyio.to_thread.run_sync(as_other_user, listener.getsockname()[1], "hello")
            gone.set()
    assert verdicts == [False, False]
