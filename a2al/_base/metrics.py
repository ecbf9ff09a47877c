"""The library's metrics, recorded through OpenTelemetry's API once the program has set a meter provider.

All the nodes of a process share the instruments. No attribute may be an AID, a path or anything else of which
a peer can make many.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

from a2al._base.forks import OwningProcess
from a2al._base.telemetry import SCOPE, Attributes, global_provider

if TYPE_CHECKING:
    from opentelemetry.metrics import CallbackOptions, Histogram, Meter, MeterProvider, Observation


class Metric(NamedTuple):
    """The definition of one metric."""

    name: str
    unit: str
    description: str


# The durations do not have the usual `http.*` names, under which a framework counts the same requests.
CALLS_MADE = Metric("a2al.client.request.duration", "s", "HTTP requests made to agents.")
CALLS_SERVED = Metric("a2al.server.request.duration", "s", "HTTP requests served by agents.")
CALLS_DENIED = Metric("a2al.server.denials", "{call}", "Calls that access rules denied.")
DIAL_FAILURES = Metric("a2al.dial.failures", "{dial}", "Attempts to connect that failed.")
DELIVERIES = Metric("a2al.deliveries", "{message}", "Sent messages that were delivered or given up.")
STORAGE_FAILURES = Metric("a2al.storage.failures", "{failure}", "Failures of a database.")
CONNECTIONS = Metric("a2al.connections", "{connection}", "Open connections.")
DHT_PEERS = Metric("a2al.dht.peers", "{peer}", "DHT nodes that answer.")
INBOX = Metric("a2al.inbox.messages", "{message}", "Messages in inboxes that are not done.")
OUTBOX = Metric("a2al.outbox.messages", "{message}", "Messages that await a receipt.")

_BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)

# The series of each counter. They begin at 0, or a monitor would not see the first failure as a rise.
_SERIES: Mapping[Metric, list[Attributes]] = {
    CALLS_DENIED: [{}],
    DIAL_FAILURES: [{"error.type": "PeerNotFound"}, {"error.type": "PeerUnreachable"}],
    DELIVERIES: [{"status": status} for status in ("delivered", "failed", "expired", "cancelled", "dead")],
    STORAGE_FAILURES: [{}],
}

Readings = Mapping[Metric, Mapping[tuple[tuple[str, str], ...], int]]
"""The values of gauges, each by its attributes as pairs."""


class NodeGauges:
    """One node's part of the gauges, which counts for the length of a `with` block.

    The SDK reads `readings` on a thread of its own, so replace them, and never change them in place.
    """

    def __init__(self) -> None:
        self.readings: Readings = {}
        self.process = OwningProcess()

    def __enter__(self) -> None:
        _open_nodes.append(self)

    def __exit__(self, *_: object) -> None:
        _open_nodes.remove(self)


class _Instruments:
    """Our instruments in one provider."""

    def __init__(self, provider: "MeterProvider") -> None:
        meter = provider.get_meter(SCOPE)
        self.durations = {metric: _create_histogram(meter, metric) for metric in (CALLS_MADE, CALLS_SERVED)}
        self.counters = {
            metric: meter.create_counter(metric.name, metric.unit, metric.description) for metric in _SERIES
        }
        for metric, series in _SERIES.items():
            for attributes in series:
                self.counters[metric].add(0, attributes)
        for metric in (CONNECTIONS, DHT_PEERS, INBOX, OUTBOX):
            meter.create_observable_up_down_counter(
                metric.name, [partial(_observe, metric)], metric.unit, metric.description
            )


_open_nodes: list[NodeGauges] = []
_added: list[_Instruments] = []  # by `also_recorded_in`


def is_on() -> bool:
    """Whether any provider takes our metrics."""
    return bool(_added) or is_global()


def is_global() -> bool:
    """Whether the program's own provider takes them."""
    return _global_instruments() is not None


def count(metric: Metric, attributes: Attributes | None = None) -> None:
    """Add one to a counter."""
    for instruments in _all_instruments():
        instruments.counters[metric].add(1, attributes)


def record(metric: Metric, duration_s: float, attributes: Attributes) -> None:
    """Add a duration to a histogram."""
    for instruments in _all_instruments():
        instruments.durations[metric].record(duration_s, attributes)


@contextmanager
def also_recorded_in(provider: "MeterProvider") -> Iterator[None]:
    """For a block, record in this provider as well as in the program's own, which can be set only once."""
    instruments = _Instruments(provider)
    _added.append(instruments)
    try:
        yield
    finally:
        _added.remove(instruments)


def _all_instruments() -> list[_Instruments]:
    instruments = _global_instruments()
    return [instruments, *_added] if instruments else _added


def _global_instruments() -> _Instruments | None:
    provider = global_provider("opentelemetry.metrics._internal", "_METER_PROVIDER", "get_meter_provider")
    return None if provider is None else _instruments_of(provider)


@lru_cache(1)
def _instruments_of(provider: Any) -> _Instruments | None:
    from opentelemetry.metrics import NoOpMeterProvider

    return None if isinstance(provider, NoOpMeterProvider) else _Instruments(provider)


def _create_histogram(meter: "Meter", metric: Metric) -> "Histogram":
    create = partial(meter.create_histogram, metric.name, metric.unit, metric.description)
    try:
        return create(explicit_bucket_boundaries_advisory=_BUCKETS_S)
    except TypeError:  # the program has an OpenTelemetry before 1.30, and did not ask for our extra
        return create()


def _observe(metric: Metric, options: "CallbackOptions") -> "list[Observation]":
    """Add up a gauge over the nodes that are open in this process. It runs on any thread."""
    from opentelemetry.metrics import Observation

    totals = Counter[tuple[tuple[str, str], ...]]()
    for node in _open_nodes.copy():
        if not node.process.is_another:
            totals.update(node.readings.get(metric, {}))
    return [Observation(total, dict(attributes)) for attributes, total in totals.items()]
