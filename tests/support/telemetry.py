"""Setting OpenTelemetry's global providers for a block, and reading what its SDK has recorded.

The API lets each provider be set only once, so its private variables are put back afterwards.
"""

from contextlib import contextmanager

import pytest
from opentelemetry import metrics, trace
from opentelemetry.metrics import _internal as metrics_state
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.util._once import Once


class Spans(InMemorySpanExporter):
    def open(self, name):
        """A span of the program's own."""
        return trace.get_tracer("test").start_as_current_span(name)

    def named(self, name):
        return [span for span in self.get_finished_spans() if span.name == name]

    def lineage(self, span):
        """The kind and name of each span from the root down to this one. All must have ended."""
        by_id = {one.context.span_id: one for one in self.get_finished_spans()}
        above = self.lineage(by_id[span.parent.span_id]) if span.parent else []
        assert span.parent is None or span.parent.trace_id == span.context.trace_id
        return [*above, f"{span.kind.name.lower()} {span.name}"]


class Measured(InMemoryMetricReader):
    def read(self, name):
        """Each value of a metric, or each count of a histogram, by the values of its sorted attributes."""
        data = self.get_metrics_data()
        scopes = data.resource_metrics[0].scope_metrics if data else []
        found = [metric for scope in scopes for metric in scope.metrics if metric.name == name]
        return {
            " ".join(str(value) for _, value in sorted(point.attributes.items())): (
                point.count if hasattr(point, "count") else point.value
            )
            for metric in found
            for point in metric.data.data_points
        }


@contextmanager
def tracing():
    provider = TracerProvider(resource=Resource.get_empty(), shutdown_on_exit=False)
    provider.add_span_processor(SimpleSpanProcessor(spans := Spans()))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trace, "_TRACER_PROVIDER", None)
        patch.setattr(trace, "_TRACER_PROVIDER_SET_ONCE", Once())
        trace.set_tracer_provider(provider)
        yield spans


@contextmanager
def measuring():
    provider = MeterProvider([measured := Measured()], Resource.get_empty(), shutdown_on_exit=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(metrics_state, "_METER_PROVIDER", None)
        patch.setattr(metrics_state, "_METER_PROVIDER_SET_ONCE", Once())
        patch.setattr(metrics_state, "_PROXY_METER_PROVIDER", metrics_state._ProxyMeterProvider())
        metrics.set_meter_provider(provider)
        yield measured
