"""Every machine in the core has the same shape, so that one loop can drive any of them."""

import ast
import importlib
import inspect
import pkgutil
from itertools import islice
from pathlib import Path
from typing import get_origin, get_type_hints

import pytest

from a2al import core
from a2al.core.backoff import Backoff

MODULES = [importlib.import_module(one.name) for one in pkgutil.walk_packages(core.__path__, "a2al.core.")]
CLASSES = [
    getattr(module, node.name)
    for module in MODULES
    for node in ast.parse(Path(module.__file__).read_text(encoding="utf-8")).body
    if isinstance(node, ast.ClassDef)
]
MACHINES = [kind for kind in CLASSES if issubclass(kind, core.Machine)]


def test_whatever_can_be_drained_is_a_machine():
    assert {core.Dht, core.QuicEndpoint} < set(MACHINES)
    assert [kind for kind in CLASSES if hasattr(kind, "drain")] == MACHINES


@pytest.mark.parametrize("machine", MACHINES, ids=lambda kind: kind.__name__)
def test_a_machine_has_the_common_shape(machine):
    for method in (machine.drain, machine.handle_timeout):
        assert list(inspect.signature(method).parameters) == ["self", "now"]
    assert get_origin(get_type_hints(machine.drain)["return"]) is list
    assert machine.deadline.fset is None
    assert get_type_hints(machine.deadline.fget)["return"] in (float | None, type(None))
    for name, method in inspect.getmembers(machine, inspect.isfunction):
        if not name.startswith("_") and "now" in inspect.signature(method).parameters:
            assert method.__annotations__["now"] is core.Instant, name


def test_a_back_off_doubles_up_to_its_limit_and_never_overflows():
    backoff = Backoff(first_s=0.5, max_s=3)
    assert list(islice(backoff.delays_s(), 5)) == [0.5, 1, 2, 3, 3]
    assert backoff.delay_s(10**6) == 3
