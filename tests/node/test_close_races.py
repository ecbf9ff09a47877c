"""A background task that wakes in the very turn in which its node closes does not fail the close."""

from contextlib import nullcontext

import anyio
import pytest

from a2al import NodeClosed
from a2al._base.concurrency import TaskScope, open_tasks

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("is_in_scope", [False, True])
@pytest.mark.parametrize("has_children", [False, True])
async def test_a_task_that_finds_its_node_closed_ends_quietly(is_in_scope, has_children):
    waiting, woken, found_closed = anyio.Event(), anyio.Event(), []

    async def search():
        async with anyio.create_task_group() if has_children else nullcontext() as group:
            if has_children:
                group.start_soon(anyio.sleep_forever)
            waiting.set()
            await woken.wait()
            found_closed.append(tasks.closed)
            tasks.check_open()

    async with open_tasks() as tasks:
        (TaskScope(tasks) if is_in_scope else tasks).start(search)
        await waiting.wait()
        woken.set()
    assert found_closed == [True]


async def test_node_closed_from_a_task_of_an_open_block_still_ends_the_block():
    async def fail():
        raise NodeClosed("another node has closed")

    with pytest.raises(ExceptionGroup) as caught:
        async with open_tasks() as tasks:
            tasks.start(fail)
            await anyio.sleep_forever()
    assert caught.group_contains(NodeClosed)
