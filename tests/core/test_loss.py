"""Request streams under loss and cancellation, which break the QUIC engine unless it is gated."""

import anyio
import pytest

from a2al.core.quic.events import Closed, StreamOpened, StreamReady
from tests.support.agents import pair, read_all
from tests.support.link import Link

AT_ONCE = 32


def answer_to(request):
    return request * (8 if request[-1] % 2 else 625)  # 64 or 5,000 bytes


def run_streams(link, total):
    """Return how many streams were answered. When there is news, one in five times, one is cancelled."""
    connection, asked, requests, answered, opened = link.connect(), {}, {}, 0, 0
    while opened < total or asked:
        while opened < total and len(asked) < AT_ONCE and connection.is_free:
            stream, request = connection.open_stream(), link.random.randbytes(8)
            stream.write(request)
            stream.finish()
            asked[stream], opened = request, opened + 1
        events = link.step()
        if events and asked and link.random.random() < 0.2:
            cancelled = link.random.choice(list(asked))
            cancelled.abort()
            del asked[cancelled]
        for event in events:
            assert not isinstance(event, Closed), event.reason
            if isinstance(event, StreamOpened):
                requests[event.stream] = None
            if not isinstance(event, StreamOpened | StreamReady):
                continue
            if (stream := event.stream) in requests and (stream.ended or stream.read_fault):
                del requests[stream]
                if stream.ended:
                    stream.write(answer_to(stream.read()))
                    stream.close()
                else:
                    stream.abort()
            elif stream in asked and stream.ended:
                assert stream.read() == answer_to(asked.pop(stream))
                stream.close()
                answered += 1
        assert link.now.mono < 600, "the streams have stalled"
    return answered


@pytest.mark.scaled
@pytest.mark.parametrize("disorder", [False, True])
@pytest.mark.parametrize("loss", [0, 0.01, 0.02, 0.05, 0.1])
def test_every_stream_that_is_not_cancelled_is_answered(loss, disorder, scale):
    for seed in range(scale(2, 12)):
        link = Link(seed, loss=loss, jitter_s=0.01 * disorder, duplicates=0.05 * disorder)
        assert run_streams(link, 3000) > 1000


async def test_a_streams_end_is_not_lost_when_it_follows_the_last_bytes_in_a_packet_of_its_own(network):
    async def answer(stream):
        await stream.receive()
        await stream.send(bytes(8000))
        await anyio.sleep(0.002)

    async with pair(network, app=None) as (alice, bob):
        await bob.serve_streams(answer)
        for _ in range(150):
            network.loss, network.delay_s = 0, 0.01
            async with await alice.connect(bob.aid) as stream:
                network.loss = 0.25
                await stream.send(b"go")
                with anyio.fail_after(25):
                    assert len(await read_all(stream)) == 8000
