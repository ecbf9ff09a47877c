"""GET `/metrics`, which gives the library's metrics in Prometheus' text format."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.resources import Resource
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from a2al._host.host import HostContext
from a2al._runtime import node_admin


@contextmanager
def open_route(host: HostContext) -> Iterator[Route]:
    """Record metrics for the length of the block, and give the route that shows them.

    The provider is not the global one, which is left for whoever runs the host to set.
    """

    async def show(request: Request) -> Response:
        await node_admin.sample_gauges(host.node)
        encode, content_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(registry), headers={"content-type": content_type})

    registry = CollectorRegistry()
    reader = PrometheusMetricReader(disable_target_info=True, scope_info_enabled=False, registry=registry)
    provider = MeterProvider([reader], Resource.get_empty(), shutdown_on_exit=False)
    with node_admin.recording_metrics(provider):
        yield Route("/metrics", show)
