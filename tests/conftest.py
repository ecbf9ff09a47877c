"""Prepares a run of the tests, and runs each async test on both event loops.

A run fetches a2ald and anvil if it lacks them, and is then sealed in a network namespace that has only
loopback, where the system allows that. A run of `tests/core` alone does neither.
"""

import gc
import inspect
import os
import shutil
import tempfile
import zlib
from functools import partial
from pathlib import Path

import pytest

import a2al.testing
from tests.support import chain, natlab, netns, reference, signature_cache
from tests.support.startup import python_path

pytest.register_assert_rewrite("tests.support.calls", "tests.support.cancelling")

BACKENDS = ["asyncio", "trio"]
LACKS = pytest.StashKey[dict]()  # why a marker's need cannot be met, by the marker's name
PURE_TESTS = Path(__file__).resolve().with_name("core")
SEALED_MARKERS = {"sealed", "a2ald", "chain", "natlab", "chromium"}
MEMORY_FOLDER = "/dev/shm"
MEMORY_FREE_BYTES_MIN = 2**32
GC_THRESHOLD = 10_000  # allocations. At Python's 700, collections take 3% of a test in virtual time


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the scaled checks at their full size")


def find(program):
    if not shutil.which(program):
        raise netns.Unavailable(f"{program} is not on PATH")


def is_pure_run(config):
    """Whether every path on the command line is in `tests/core`.

    The markers would say more, but are known only after collection, which is too late to seal the process.
    """
    paths = [config.invocation_params.dir / argument.split("::")[0] for argument in config.args]
    return bool(paths) and all(path.resolve().is_relative_to(PURE_TESTS) for path in paths)


def pytest_configure(config):
    signature_cache.install()
    os.environ["PYTHONPATH"] = python_path(os.environ.get("PYTHONPATH"))
    lacks = config.stash[LACKS] = {}
    if is_pure_run(config):
        lacks["sealed"] = "a run of tests/core is not sealed, so this test belongs in another folder"
        return
    needs = {  # in this order, because nothing can be fetched once the process is sealed
        "a2ald": reference.install,
        "chain": chain.install,
        "sealed": netns.seal,
        "natlab": natlab.check_programs,
        "chromium": partial(find, "chromium"),
        "curl": partial(find, "curl"),
        "git": partial(find, "git"),
    }
    for need, prepare in needs.items():
        try:
            prepare()
        except netns.Unavailable as reason:
            lacks[need] = str(reason)


def pytest_runtest_setup(item):
    needs = {marker.name for marker in item.iter_markers()}
    if needs & SEALED_MARKERS:
        needs.add("sealed")
    for need, reason in item.config.stash[LACKS].items():
        if need in needs:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def pytest_generate_tests(metafunc):
    if "network" in metafunc.fixturenames:
        metafunc.parametrize("network", BACKENDS)


def pytest_collection_modifyitems(config, items):
    """Short of a soak, a `slow` test runs on one event loop, which its name and other parameters choose."""

    def is_spared(item):
        if not item.get_closest_marker("slow") or not hasattr(item, "callspec"):
            return False
        backend = item.callspec.params.get("network") or item.callspec.params.get("anyio_backend")
        return backend and backend == BACKENDS[zlib.crc32(item.name.replace(backend, "").encode()) % 2]

    if not config.getoption("--soak"):
        config.hook.pytest_deselected(items=list(filter(is_spared, items)))
        items[:] = [item for item in items if not is_spared(item)]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Make garbage collection cheap. Unless it is frozen, all that the tests import is walked each time."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.set_threshold(GC_THRESHOLD)
        gc.enable()


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    """An async test that takes `network` runs in virtual time, once on each backend."""
    test = pyfuncitem.obj
    if inspect.iscoroutinefunction(test) and "network" in pyfuncitem.funcargs:

        def in_virtual_time(network, **arguments):
            a2al.testing.run(lambda virtual: test(network=virtual, **arguments), backend=network)

        pyfuncitem.obj = in_virtual_time
    try:
        return (yield)
    finally:
        pyfuncitem.obj = test


@pytest.fixture(params=BACKENDS)
def anyio_backend(request):
    return request.param


@pytest.fixture
def memory_path(tmp_path_factory):
    """An empty folder, which is in memory if there is room. Syncing a disk costs time and CPU."""
    if os.access(MEMORY_FOLDER, os.W_OK) and shutil.disk_usage(MEMORY_FOLDER).free > MEMORY_FREE_BYTES_MIN:
        with tempfile.TemporaryDirectory(prefix="a2al-test-", dir=MEMORY_FOLDER) as folder:
            yield Path(folder)
    else:
        yield tmp_path_factory.mktemp("memory")


@pytest.fixture
def tmp_path(tmp_path, request):
    """A test in virtual time has its folder in memory. The others use the real disk."""
    return request.getfixturevalue("memory_path") if "network" in request.fixturenames else tmp_path


@pytest.fixture
def files_are_fetched(monkeypatch):
    """No file is small enough to go with its message, so a test of fetching needs no large one."""
    monkeypatch.setattr("a2al.core.messages.carrying.FILE_BYTES_MAX", -1)


@pytest.fixture
def lab():
    with natlab.NatLab() as lab:
        yield lab


@pytest.fixture
def scale(request):
    """`scale(small, full)` gives the size that this run is for."""
    return lambda small, full: full if request.config.getoption("--soak") else small
