"""Chat: its latency, its rate, and what a full store costs."""

MESSAGES = 250  # one at a time, for the latency
GAP_S = 0.002  # between one's acknowledgement and the next
SENDERS = 32
LOOP_S = 3.0
TEXT_BYTES = 64


def percentiles(seconds):
    ranked = sorted(seconds)
    return {"p50_ms": ranked[len(ranked) // 2] * 1e3, "p99_ms": ranked[int(len(ranked) * 0.99)] * 1e3}
