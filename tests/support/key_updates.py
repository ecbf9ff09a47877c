"""Making key updates frequent, and seeing them happen."""

from collections import Counter

from a2al.core.quic.engine import key_usage
from tests.support import limits


def update_often(monkeypatch, after_packets):
    """Lower the threshold. Return a count, for each end of a connection, of its changes of key phase."""

    def handle_sent(usage, packets, phase):
        changes[usage] += phase != phases.get(usage, 0) and phase is not None
        phases[usage] = phase or 0
        shipped(usage, packets, phase)

    changes, phases, shipped = Counter(), {}, key_usage.KeyUsage.handle_sent
    limits.lower(monkeypatch, key_usage, "UPDATE_AFTER_PACKETS", 2**22, after_packets)
    monkeypatch.setattr(key_usage.KeyUsage, "handle_sent", handle_sent)
    return changes
