"""OpenTelemetry's SDK as the global providers, for the length of one test."""

import pytest

from tests.support import telemetry


@pytest.fixture
def spans():
    with telemetry.tracing() as spans:
        yield spans


@pytest.fixture
def measured():
    with telemetry.measuring() as measured:
        yield measured
