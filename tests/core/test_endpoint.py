"""Late frames, and the choice of addresses to dial, with no event loop."""

import pytest

from a2al.core.addresses import Scope
from a2al.core.machine import Instant
from a2al.core.quic.dial import Dial, DialGaveUp, StartHandshake, StartSearch
from a2al.core.quic.engine.events import Stopped
from a2al.core.quic.events import StreamOpened
from tests.support.link import Link


@pytest.mark.parametrize("informant", [Scope.PUBLIC, Scope.MACHINE])
def test_a_record_from_a_public_holder_cannot_send_us_inwards(informant):
    inward, outward = [("127.0.0.1", 22), ("10.0.0.1", 22)], ("192.0.2.1", 4121)
    dial = Dial([], Instant(0, 0))
    assert dial.drain(Instant(0, 0)) == [StartSearch()]
    dial.handle_addresses([("169.254.0.1", 80), *inward, outward], informant, Instant(0, 0))
    attempts = [output for step in range(8) for output in dial.drain(Instant(step / 4, 0))]
    assert attempts == [
        StartHandshake(address) for address in [*inward * (informant is Scope.MACHINE), outward]
    ]
    assert [type(output) for output in dial.drain(Instant(8, 0))] == [DialGaveUp]


def test_a_late_frame_for_a_finished_stream_opens_no_new_one():
    link = Link()
    (stream := link.connect().open_stream()).write(b"hello")
    while not (opened := [event for event in link.step() if isinstance(event, StreamOpened)]):
        pass
    stream.abort()
    opened[0].stream.abort()
    while link.now.mono < 1:
        link.step()
    theirs = opened[0].connection
    assert not theirs._streams._live
    theirs._streams._handle(Stopped(stream.id, 1))  # as the engine reports a repeat
    assert not theirs._in_use
