"""Fixtures that choose how nodes on the in-memory network signal through a hub."""

import pytest

from a2al.core.nat.hub import SignalingHub


@pytest.fixture
def sessions_only(monkeypatch):
    """Hubs ignore a request for a punch over UDP, as a2ald's do."""
    monkeypatch.setattr(SignalingHub, "handle_punch_request", lambda *_: None)


@pytest.fixture(params=["UDP too", "sessions only"])
def each_signaling(request):
    """Runs a test with our own hubs, and again with `sessions_only`."""
    if request.param == "sessions only":
        request.getfixturevalue("sessions_only")
