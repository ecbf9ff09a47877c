"""Which calls a node answers."""

import pytest

from a2al.core import Signer
from a2al.core.access import Policy
from a2al.core.machine import Instant
from a2al.core.nat.calls import IncomingCalls, OpenSession, pair_of
from a2al.core.nat.signaling import Hub, Incoming

ME, CALLER = (Signer.from_seed(bytes([number]) * 32).aid for number in (1, 2))
PAIR = ME, CALLER
HUB, OTHER_HUB = Hub.parse("ws://203.0.113.1:4121"), Hub.parse("ws://203.0.113.2:4121")
NO_RULES = Policy()


@pytest.fixture
def calls():
    return IncomingCalls()


def is_answered(calls, seconds=0, *, hub=HUB, policy=NO_RULES, sessions=()):
    now = Instant(seconds, 0)
    calls.handle_call(PAIR, hub, policy, sessions, now)
    return [(answer.pair, answer.hub) for answer in calls.drain(now)] == [(PAIR, hub)]


def test_a_call_must_name_two_aids():
    assert pair_of(Incoming("id", caller=str(CALLER), target=str(ME))) == PAIR
    assert pair_of(Incoming("id", caller="nobody", target=str(ME))) is None


def test_a_stranger_is_answered_but_a_denied_caller_is_not(calls):
    assert is_answered(calls)
    assert not is_answered(calls, policy=Policy(denied=frozenset([CALLER])))


def test_a_call_to_an_agent_that_is_not_here_is_ignored(calls):
    assert not is_answered(calls, policy=None)


def test_a_session_at_the_same_hub_covers_a_call_until_just_after_it_is_answered(calls):
    waiting = OpenSession(HUB, is_calling=True, began_at=0, answered_at=None)
    paired = OpenSession(HUB, is_calling=True, began_at=0, answered_at=1)
    assert not is_answered(calls, 1, sessions=[waiting])
    assert not is_answered(calls, 1.4, sessions=[paired])
    assert is_answered(calls, 1.5, sessions=[paired])


def test_one_call_through_two_hubs_gets_one_answer(calls):
    answering = OpenSession(HUB, is_calling=False, began_at=0, answered_at=None)
    assert not is_answered(calls, 0.1, hub=OTHER_HUB, sessions=[answering])
    assert is_answered(calls, 0.2, hub=OTHER_HUB, sessions=[answering])


def test_a_pair_has_at_most_four_sessions(calls):
    old = OpenSession(HUB, is_calling=False, began_at=0, answered_at=0)
    assert is_answered(calls, 1, sessions=[old] * 3)
    assert not is_answered(calls, 1, sessions=[old] * 4)


def test_a_full_node_answers_again_when_a_slot_is_freed(calls):
    assert sum(is_answered(calls, seconds) for seconds in range(70)) == 64
    calls.handle_answer_ended()
    assert is_answered(calls, 70)


def test_each_hub_has_a_rate_of_its_own(calls):
    for _ in range(64):
        assert is_answered(calls)
        calls.handle_answer_ended()
    assert sum(is_answered(calls, 1) for _ in range(20)) == 10
    assert is_answered(calls, 1, hub=OTHER_HUB)


def test_a_peer_is_known_once_we_have_dialled_it_but_not_by_calling_us(calls):
    calls.handle_connected(PAIR, dialled=False)
    assert not calls.is_known(PAIR, Policy(anyone=True))
    calls.handle_connected(PAIR, dialled=True)
    assert calls.is_known(PAIR, NO_RULES)


def test_a_peer_that_is_allowed_by_name_is_known(calls):
    assert calls.is_known(PAIR, Policy(allowed=frozenset([CALLER])))
