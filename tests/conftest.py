"""The whole run is sealed in a namespace with only loopback, where the system allows that."""

import gc
import inspect
import os
import shutil
import zlib
from functools import partial

import pytest

import a2al.testing
from tests.support import chain, natlab, netns, reference

pytest.register_assert_rewrite("tests.support.calls", "tests.support.cancelling")

BACKENDS = ["asyncio", "trio"]
LACKS = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the scaled checks at their full size")


def find(program):
    if not shutil.which(program):
        raise netns.Unavailable(f"{program} is not on PATH")


def pytest_configure(config):
    lacks = config.stash[LACKS] = {}
    needs = {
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
    for need, reason in item.config.stash[LACKS].items():
        if need in needs or (need == "sealed" and needs & {"a2ald", "chain", "natlab", "chromium"}):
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


def pytest_collection_finish():
    """Or every full collection would walk all that the test modules import."""
    gc.collect()
    gc.freeze()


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
def lab():
    with natlab.NatLab() as lab:
        yield lab


@pytest.fixture
def scale(request):
    """`scale(small, full)` gives the size that this run is for."""
    return lambda small, full: full if request.config.getoption("--soak") else small
