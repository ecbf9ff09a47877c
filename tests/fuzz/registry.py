"""The table of targets. Each takes any bytes, and must return or raise one of its own errors."""

from contextlib import suppress
from typing import NamedTuple

from a2al.core.errors import Malformed


class Target(NamedTuple):
    parse: object
    samples: list
    errors: tuple

    def run(self, data):
        """Return whether the input was taken."""
        with suppress(*self.errors):
            self.parse(data)
            return True
        return False


TARGETS = {}


def target(*samples, errors=(Malformed,)):
    def add(parse):
        TARGETS[parse.__name__] = Target(parse, list(samples), errors)

    return add


def each(data, *parsers, errors=(Malformed,)):
    """Give it to every parser. It is refused if all refuse it."""
    taken = 0
    for parse in parsers:
        with suppress(*errors):
            taken += parse(data) is not None
    if not taken:
        raise errors[0]("no parser took it")
