"""The operations on services that only the `a2al run` host needs, and that the public API does not have."""

from contextlib import AbstractAsyncContextManager
from typing import NamedTuple

import httpx2

from a2al._base.concurrency import BackgroundTasks
from a2al._runtime.service.access import Access
from a2al._runtime.service.client import ServiceClient, Tunnel
from a2al._runtime.service.http_transport import ServiceTransport
from a2al._runtime.service.service import Service
from a2al._runtime.service.tcp_proxy import TrafficMeter
from a2al.core.access import Policy, encode_token
from a2al.core.identity.aid import AID

__all__ = ["Policy", "TrafficMeter"]  # the host takes these from here, with the functions that use them


class TcpCaller(NamedTuple):
    """The verified caller behind a connection to an agent's TCP service, and that connection's traffic."""

    aid: AID
    key: bytes
    meter: TrafficMeter


class AdminClient:
    """Makes the host's calls, which may be made as the node itself and may count their traffic."""

    def __init__(self, client: ServiceClient, tasks: BackgroundTasks) -> None:
        self._client = client
        self._tasks = tasks

    def transport(self, peer: AID, token: str | None) -> httpx2.AsyncBaseTransport:
        """Make an httpx2 transport that shows the token to this peer."""
        return ServiceTransport(self._client, {peer: encode_token(token)}, self._tasks)

    def tunnel(
        self, peer: AID, port: int, token: str | None, meter: TrafficMeter
    ) -> AbstractAsyncContextManager[Tunnel]:
        """Open a tunnel as `Agent.tunnel` does, and count its traffic in the meter."""
        return self._client.tunnel(peer, port, encode_token(token), meter)


def policy_of(access: Access) -> Policy:
    """Return an agent's access rules as one value, with the hash of its token, so that they can be moved."""
    return access._policy_store.policy


async def replace_policy(access: Access, policy: Policy) -> None:
    """Change all of an agent's access rules in one commit."""
    await access._policy_store.change(lambda _: policy)


def current_service(service: Service) -> object:
    """Return an object that stays the same for as long as the agent has the same service."""
    return service._handler


def tcp_caller(service: Service, port: int) -> TcpCaller | None:
    """Find who is behind the connection that the agent's TCP service sees from that port."""
    proxy = service.tcp_proxies.get(port)
    if proxy is None:
        return None
    return TcpCaller(proxy.peer.aid, proxy.peer.key, proxy.meter)
