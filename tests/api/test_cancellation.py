"""Cancelling any public call at any await leaves the node usable and its store whole."""

import asyncio
import inspect
import logging
import threading

import pytest

import a2al
import a2al.testing
from a2al._base.environment import ThreadWorker
from tests.support.calls import COVERED, SCENARIOS, App
from tests.support.cancelling import open_stage

WAYS = [
    *((backend, way) for backend in ("trio", "asyncio") for way in ("scope", "scope-late")),
    *(("asyncio", way) for way in ("task", "task-late", "task-thrice")),
]
DELICATE = {
    ("asyncio", "task", "again"): "open_and_close remove_agent_that_is_served_meanwhile",
    ("asyncio", "task-late", "again"): "serve receive_what_waits connect",
    ("asyncio", "task-thrice", "again"): "put_bytes",
    ("asyncio", "scope", "reopen"): "put_bytes remove_object create_room receive_what_waits Access.allow",
    ("trio", "scope", "close"): "serve create_room receive_what_waits",
}


def is_usual(scenario, *manner):
    """Short of a soak, every scenario is played in one manner, and the delicate ones in more."""
    return manner == ("trio", "scope", "again") or scenario in DELICATE.get(manner, "").split()


def can_wait(function):
    """A coroutine function, or one that gives an async iterator, context manager or client."""
    gives = str(inspect.get_annotations(inspect.unwrap(function)).get("return"))
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function) or "Async" in gives


def test_every_public_call_that_can_wait_has_a_scenario():
    public = {name: getattr(a2al, name) for name in a2al.__all__}
    functions = {name: one for name, one in public.items() if inspect.isfunction(one)} | {
        f"{name}.{member}": function
        for name, kind in public.items()
        if inspect.isclass(kind)
        for member, function in inspect.getmembers(kind, inspect.isroutine)
        if not member.startswith("_") or member in ("__aenter__", "__aexit__", "__anext__", "__await__")
    }
    assert {name for name, function in functions.items() if can_wait(function)} == COVERED


@pytest.mark.scaled
@pytest.mark.timeout(600)
@pytest.mark.parametrize("follow_up", ["again", "reopen", "close"])
@pytest.mark.parametrize("part", SCENARIOS)
def test_a_call_may_be_cancelled_at_any_await(part, follow_up, scale, memory_path, caplog, request):
    if part == "Objects":
        request.getfixturevalue("files_are_fetched")

    async def story(network):
        async with open_stage(network, memory_path / f"{backend} {way}", App()) as stage:
            return await stage.play(chosen, way, follow_up)

    for backend, way in WAYS:
        usual = [one for one in SCENARIOS[part] if is_usual(one.__name__, backend, way, follow_up)]
        if chosen := scale(usual, SCENARIOS[part]):
            print(f"{backend} {way}: {a2al.testing.run(story, backend=backend)} cancellations")
    assert [record.getMessage() for record in caplog.records if record.levelno >= logging.ERROR] == []


def test_the_threads_work_is_waited_for_through_many_cancellations():
    async def main():
        worker, release = ThreadWorker(), threading.Event()
        task = asyncio.create_task(worker.run(release.wait))
        for _ in range(5):
            await asyncio.sleep(0)
            task.cancel()
        was_waiting = not task.done()
        release.set()
        await asyncio.wait([task])
        await asyncio.to_thread(worker.close)
        return was_waiting, task.cancelled()

    assert asyncio.run(main()) == (True, True)
