"""These operations call peers, by one request or a tunnel, and say who is calling a local TCP service."""

import base64
import errno
import math
import time
from contextlib import aclosing, suppress
from functools import partial
from typing import Annotated

import anyio
import httpx2
from pydantic import Field

from a2al import AID, AccessDenied, Agent, NotServing, PeerNotFound, PeerUnreachable
from a2al._host.api.operations import Base64, Json, Operations, in_base64, rfc3339
from a2al._host.errors import Refusal
from a2al._host.host import HostContext, HostTunnel
from a2al._runtime import network_admin
from a2al._runtime.service import service_admin

FETCH_TIMEOUT_S = 30.0
BODY_BYTES_MAX = 4 * 2**20
TEXT_BYTES_MAX = 100_000
IDLE_TIMEOUT_S = 360
NEVER = "0001-01-01T00:00:00Z"  # Go's zero time

Local = Annotated[
    str, Field(description="The local agent to call as, which the peer sees. By default, the node.")
]
Token = Annotated[str, Field(description="The peer's access token, if it has given you one.")]

operation = Operations()


async def _calling_agent(host: HostContext, local_aid: str) -> Agent | None:
    return await host.agent(local_aid) if local_aid else None


@operation("POST /fetch/{remote_aid}", tool="a2al_fetch")
async def fetch(
    host: HostContext,
    remote_aid: AID,
    path: Annotated[str, Field(description="With any query string.")] = "/",
    method: str = "GET",
    headers: Annotated[
        dict[str, list[str]] | None, Field(description="Each name with a list of values.")
    ] = None,
    body_base64: Base64 = b"",
    body_text: Annotated[str, Field(description="The body as text, in place of body_base64.")] = "",
    local_aid: Local = "",
    access_token: Token = "",
) -> Json:
    """Make one HTTP request of a remote agent's service, which must be awake. The result has the `status`,
    the `headers`, and the `body` in base64, cut at 4 MiB. A short body of UTF-8 is also given as `text`.
    """
    request = httpx2.Request(
        method.upper() or "GET",
        f"a2al://{remote_aid}/{path.removeprefix('/')}",
        headers=[(name, value) for name, values in (headers or {}).items() for value in values],
        content=body_base64 or body_text.encode() or None,
    )
    me = await _calling_agent(host, local_aid)
    transport = network_admin.calling_as(host.node, me).transport(remote_aid, access_token or None)
    body = bytearray()
    with anyio.fail_after(FETCH_TIMEOUT_S):
        async with aclosing(await transport.handle_async_request(request)) as response:
            async for piece in response.stream:  # type: ignore[union-attr]
                body += piece
                if len(body) > BODY_BYTES_MAX:
                    break
    fields: dict[str, list[str]] = {}
    for name, value in response.headers.multi_items():
        fields.setdefault(name.title(), []).append(value)
    result = {
        "status": response.status_code,
        "headers": fields,
        "body": in_base64(bytes(body[:BODY_BYTES_MAX])),
    }
    if len(body) <= TEXT_BYTES_MAX:
        with suppress(UnicodeDecodeError):
            result["text"] = body.decode()
    if len(body) > BODY_BYTES_MAX:
        result["truncated"] = True
    return result


async def _open(
    host: HostContext, local_aid: str, peer: AID, token: str, port: int, idle_s: float, *, once: bool
) -> HostTunnel:
    """Open a tunnel. What is returned has no port if the peer denied it."""
    me = await _calling_agent(host, local_aid)
    local = me.aid if me else (await host.node.status()).aid
    tunnel = HostTunnel(local, peer, idle_max_s=idle_s, one_session=once)
    try:
        await host.tunnels.open(
            tunnel, partial(network_admin.calling_as(host.node, me).tunnel, peer, port, token or None)
        )
    except AccessDenied:
        pass
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        raise Refusal(409, "port_in_use", f"Another program has port {port}.") from error
    return tunnel


@operation(
    "POST /connect/{remote_aid}",
    tool="a2al_connect",
    errors={PeerNotFound: (404, "resolve failed"), PeerUnreachable: (502, "quic connect failed")},
)
async def connect(
    host: HostContext, remote_aid: AID, local_aid: Local = "", access_token: Token = ""
) -> Json:
    """Open a local port for one TCP session with a remote agent's service. For HTTP, prefer a2al_fetch.
    `allowed` is false if the agent denies you.
    """
    tunnel = await _open(host, local_aid, remote_aid, access_token, 0, IDLE_TIMEOUT_S, once=True)
    if not tunnel.port:
        return {"connected": True, "allowed": False}
    return {"connected": True, "allowed": True, "tunnel": _listen(tunnel)}


@operation(
    "POST /tunnel/{remote_aid}",
    tool="a2al_tunnel_open",
    status=201,
    errors=dict.fromkeys([PeerUnreachable, NotServing], (502, "quic connect failed")),
)
async def open_tunnel(
    host: HostContext,
    remote_aid: AID,
    local_aid: Local = "",
    access_token: Token = "",
    local_port: Annotated[int, Field(ge=0, le=65535, description="By default, any that is free.")] = 0,
    idle_timeout_sec: Annotated[int, Field(ge=-1, description="0 is six minutes, and -1 is never.")] = 0,
) -> Json:
    """Open a lasting local port, `listen`, whose every TCP connection reaches a remote agent's service. Only
    this user's programs can use it. It closes by itself when it goes unused. `allowed` is false if the agent
    denies you.
    """
    idle_s = math.inf if idle_timeout_sec < 0 else idle_timeout_sec or IDLE_TIMEOUT_S
    tunnel = await _open(host, local_aid, remote_aid, access_token, local_port, idle_s, once=False)
    return await _view(host, tunnel)


@operation("GET /tunnel", tool="a2al_tunnel_list")
async def list_tunnels(host: HostContext) -> Json:
    """List the open tunnels, with their ports and how much has passed."""
    return {"tunnels": [await _view(host, tunnel) for tunnel in host.tunnels.listed()]}


@operation("GET /tunnel/{tunnel_id}")
async def get_tunnel(host: HostContext, tunnel_id: str) -> Json:
    return await _view(host, host.tunnels.get(tunnel_id))


@operation("POST /tunnel/{tunnel_id}/reset", status=204)
@operation("DELETE /tunnel/{tunnel_id}", tool="a2al_tunnel_close", status=204)
async def close_tunnel(host: HostContext, tunnel_id: str) -> Json:
    """Close a tunnel by its `id`, and cut its connections."""
    await host.tunnels.close(tunnel_id)
    return {"closed": True}


@operation("GET /sessions/{port}")
async def session(host: HostContext, port: int) -> Json:
    """Say which agent is behind the connection that a local TCP service sees coming from `port`."""
    for me in await host.node.agents():
        if found := service_admin.tcp_caller(network_admin.service(me), port):
            caller, key, meter = found
            return {
                "caller_aid": str(caller),
                "caller_pubkey": base64.urlsafe_b64encode(key).decode().rstrip("="),
                "local_aid": str(me.aid),
                "connected_at": _when(meter.began_at),
                "last_progress_at": _when(meter.moved_at),
                "bytes_up": meter.sent,
                "bytes_down": meter.received,
            }
    raise Refusal(404, "session not found", f"No caller is joined to a service from port {port}.")


async def _view(host: HostContext, tunnel: HostTunnel) -> Json:
    connections = (await host.node.status()).connections
    paths = {one.path for one in connections if (one.agent, one.peer) == (tunnel.local, tunnel.peer)}
    return {
        "id": tunnel.id,
        "listen": _listen(tunnel),
        "local_aid": str(tunnel.local),
        "remote_aid": str(tunnel.peer),
        "connected": bool(paths),
        "allowed": bool(tunnel.port),
        "is_relayed": paths == {"relay"},
        "opened_at": _when(tunnel.meter.began_at),
        "last_activity": _when(tunnel.active_at),
        "last_progress_at": _when(tunnel.meter.moved_at),
        "active_conns": tunnel.meter.begun - tunnel.meter.ended,
        "bytes_up": tunnel.meter.sent,
        "bytes_down": tunnel.meter.received,
    }


def _listen(tunnel: HostTunnel) -> str:
    return f"127.0.0.1:{tunnel.port}" if tunnel.port else ""


def _when(moment: float | None) -> str:
    """Format a time of the monotonic clock as a time of day."""
    return NEVER if moment is None else rfc3339(time.time() - anyio.current_time() + moment)
