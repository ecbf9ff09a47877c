"""Fitting batches to a link, so that little is lost when one fails and those behind it do not wait long."""

BATCH_S = 4.0  # that one batch should take
BYTES_MIN = 4096


class BatchSize:
    """How many bytes to put in the next batch, by how fast the last one went.

    A single item that is larger still goes, by itself.
    """

    def __init__(self, first_bytes: int, bytes_max: int) -> None:
        self.bytes = first_bytes
        self._bytes_max = bytes_max

    def handle_done(self, size: int, took_s: float) -> None:
        fitting = int(size * BATCH_S / max(took_s, 0.001))
        if took_s <= BATCH_S:
            fitting = max(fitting, self.bytes)  # a small batch says little about the link
        self.bytes = min(max(fitting, BYTES_MIN), self._bytes_max)

    def handle_failure(self) -> None:
        self.bytes = max(self.bytes // 4, BYTES_MIN)
