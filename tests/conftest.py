"""The whole run is sealed in a namespace with only loopback, where the system allows that."""

import inspect
import os

import pytest

import a2al.testing
from tests.lab import reference, sealed

BACKENDS = ["asyncio", "trio"]
LACKS = pytest.StashKey[dict]()


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="run the scaled checks at their full size")


def pytest_configure(config):
    lacks = config.stash[LACKS] = {}
    for need, prepare in {"a2ald": reference.install, "sealed": sealed.seal}.items():
        try:
            prepare()
        except sealed.Unavailable as reason:
            lacks[need] = str(reason)


def pytest_runtest_setup(item):
    needs = {marker.name for marker in item.iter_markers()}
    for need, reason in item.config.stash[LACKS].items():
        if need in needs or (need == "sealed" and "a2ald" in needs):
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def pytest_generate_tests(metafunc):
    if "network" in metafunc.fixturenames:
        metafunc.parametrize("network", BACKENDS)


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
def scale(request):
    """`scale(small, full)` gives the size that this run is for."""
    return lambda small, full: full if request.config.getoption("--soak") else small
