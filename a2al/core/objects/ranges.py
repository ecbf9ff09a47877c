"""The ranges of an object that is being downloaded, and the buffer that puts their bytes in order."""

from attrs import Factory, define

NO_END = 2**63  # of an object whose size is not known yet


@define(eq=False)
class Range:
    """A run of an object's bytes, which has come as far as `position`. A split brings its `end` nearer."""

    position: int
    end: int
    pieces: list[bytes] = Factory(list)

    @property
    def missing(self) -> int:
        return max(0, self.end - self.position)

    def add(self, piece: bytes) -> None:
        """Take the next bytes. Any beyond the end were asked for before a split, and are dropped."""
        if piece := piece[: self.missing]:
            self.pieces.append(piece)
            self.position += len(piece)


class RangeAssembler:
    """The rest of an object, as ranges in order with no gap. They fill in any order."""

    def __init__(self, start: int) -> None:
        self.ranges = [Range(start, NO_END)]

    @property
    def missing(self) -> int:
        """How many bytes have yet to come."""
        return sum(one.missing for one in self.ranges)

    @property
    def in_order_to(self) -> int:
        """The position before which every byte has come."""
        return next((one for one in self.ranges if one.missing), self.ranges[-1]).position

    def split(self, whole: Range, size: int) -> Range:
        """Leave a range with `size` bytes missing, and return a new one that has the rest."""
        rest = Range(whole.position + size, whole.end)
        whole.end = rest.position
        self.ranges.insert(self.ranges.index(whole) + 1, rest)
        return rest

    def take(self) -> list[bytes]:
        """Remove the bytes before `in_order_to`, and return them."""
        pieces = []
        while True:
            first = self.ranges[0]
            pieces += first.pieces
            first.pieces = []
            if first.missing or len(self.ranges) == 1:
                return pieces
            del self.ranges[0]
