"""This is the body of `a2al run`: it runs a node and its HTTP port, until a signal or `a2al stop`."""

import logging
import os
import shutil
import signal
import socket
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import FrameType

import anyio
import uvicorn
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from a2al._host.cancellation import cancel_when
from a2al._host.errors import Refusal
from a2al._host.host import HostContext, open_host
from a2al._host.settings import FILES_FOLDER, HostSettings, RunOptions, make_node
from a2al._host.web import guard
from a2al._host.web.app import open_app
from a2al._host.web.guard import HttpConnection
from a2al._host.web.rest import UPLOAD_PREFIX
from a2al._runtime import network_admin

API_ADDRESS = "127.0.0.1", 2121
GRACE_S = 0.5  # for the requests that are under way at a stop
SHUTDOWN_TIMEOUT_S = 2
FORCED_EXIT_DELAY_S = 2.0  # from a second Ctrl-C to the end of the process
_LOOPBACK_FOR_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}

logger = logging.getLogger("a2al.host")


class _Server(uvicorn.Server):
    """uvicorn's server, which stops when the host does, and the host when it does."""

    host: HostContext

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Handle a signal. A second Ctrl-C ends the process even if the loop is blocked.

        Nothing is lost by that, since what the node has accepted is on disk.
        """
        if sig == signal.SIGINT and self.should_exit:
            timer = threading.Timer(FORCED_EXIT_DELAY_S, os._exit, [128 + sig])
            timer.daemon = True
            timer.start()
        super().handle_exit(sig, frame)

    async def on_tick(self, counter: int) -> bool:
        should_exit = await super().on_tick(counter) or self.host.stopping.is_set()
        if should_exit:
            self.host.stopping.set()  # so that event streams end by themselves
        return should_exit


async def run(options: RunOptions, on_ready: Callable[[HostContext], None]) -> None:
    """Run a host until it is stopped. `on_ready` is called once its port is open and recorded."""
    folder = options.data_dir.expanduser().absolute()
    settings = options.settings()
    settings.check_all_are_known(folder)
    node = make_node(folder, settings)
    server = _Server(_uvicorn_config())
    logging.getLogger("uvicorn.error").addFilter(_is_a_fault)
    # uvicorn raises a signal again when it has done with it. This puts that off until the node has closed.
    with server.capture_signals():
        async with node:
            for upload in folder.glob(f"{UPLOAD_PREFIX}*"):  # which a crash has left
                shutil.rmtree(upload, ignore_errors=True)
            with _listen(settings.api_addr) as listener:
                listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # which connections inherit
                ip, port = listener.getsockname()[:2]
                files = Path(settings.files or folder / FILES_FOLDER)
                async with open_host(node, settings, files, port) as host, open_app(host) as app:
                    server.host = host
                    server.config.app = partial(_answer, host, app)
                    settings.api = "http://" + _address(_LOOPBACK_FOR_WILDCARD.get(ip, ip), port)
                    await anyio.to_thread.run_sync(settings.save, folder)
                    host.config = _config_view(settings, _address(ip, port))
                    on_ready(host)
                    await server.serve([listener])


def _config_view(settings: HostSettings, api_addr: str) -> dict[str, object]:
    """Return the settings for GET /config. Of a secret it says only that there is one, as a2ald does."""
    return {
        "listen_addr": settings.listen,
        "api_addr": api_addr,
        "announce": settings.announce,
        "disable_upnp": not settings.port_mapping,
        "require_token": settings.require_token,
        "log_level": settings.log_level,
        "turn": "***" if settings.turn else "",
        "network_key": "***" if settings.network_key else "",
    }


async def _answer(host: HostContext, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Run the app for one request, and end the request if it outlasts the host.

    uvicorn would end it with a 500 and a traceback.
    """
    has_begun = False

    async def overdue() -> None:
        await host.stopping.wait()
        await anyio.sleep(GRACE_S)

    async def record_and_send(message: Message) -> None:
        nonlocal has_begun
        has_begun = True
        await send(message)

    async with cancel_when(overdue):
        await app(scope, receive, record_and_send)
    if host.stopping.is_set() and not has_begun:
        refusal = Refusal(503, "host stopping", "It stopped part way, so the call may or may not have run.")
        await guard.refusal_response(Request(scope), refusal)(scope, receive, send)


def _is_a_fault(record: logging.LogRecord) -> bool:
    """Filter out uvicorn's complaint of an unfinished response, which is how we cut one on purpose."""
    return "without completing response" not in str(record.msg)


def _uvicorn_config() -> uvicorn.Config:
    return uvicorn.Config(
        "",
        interface="asgi3",
        lifespan="off",
        http=HttpConnection,
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_graceful_shutdown=SHUTDOWN_TIMEOUT_S,
    )


def _listen(given: str | None) -> socket.socket:
    """Open the API's socket. If no address was given and the usual port is taken, take a free one."""
    host, port = API_ADDRESS if given is None else network_admin.parse_address(given)
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        if given is not None:
            raise OSError(
                f"The API cannot listen on {given}: {error.strerror}. Choose another --api-addr, "
                "or `--reset api-addr`."
            ) from error
    logger.warning("Another program has port %d, so the API takes a free one.", port)
    return socket.create_server((host, 0))


def _address(ip: str, port: int) -> str:
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"
