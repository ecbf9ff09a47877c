"""The fold: what each message does, what is refused with which code, and what always holds."""

import base64
import copy
import itertools
import json
from collections import Counter
from contextlib import contextmanager
from random import Random

import pytest
import rfc8785
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from hypothesis import given, settings
from hypothesis import strategies as st

from a2al.coalition import HostFaulty, Offer, OwnerKey, Refused, least_cost, replay
from a2al.coalition._rules import chain as chains
from a2al.coalition._rules import transitions
from a2al.coalition._rules.chain import Chain
from a2al.coalition._rules.values import JwsKey
from tests.support.coalition_chain import Table

NARROW = {"audience": "participants", "participants": ["p1"]}


@contextmanager
def refused(code):
    with pytest.raises(Refused) as caught:
        yield
    assert caught.value.code == code, caught.value


def agents_key(table, by):
    """The agent's key, posing as the owner's."""
    return OwnerKey(table.people[by].seed)


def test_a_signature_is_the_known_one_and_has_one_spelling():
    key, value = JwsKey.from_seed("k", b"\1" * 32), {"n": 7.0, "a": "é"}
    signature = key.sign(value)
    assert signature == (
        "eyJhbGciOiJFZERTQSIsImtpZCI6ImsiLCJ0eXAiOiJKT1NFIn0..iB7jSUHUaqLfSJo4GA7SjNAppZREVTH31DifT5PlxG2Rd4o2A3N23"
        "Z46L3Rlti8zbphsHwnkMlobOo1kD-cyBw"
    )
    assert key.public.has_signed({"a": "é", "n": 7}, signature)
    for other in (signature[:-1] + "x", signature + "==", JwsKey.from_seed("j", b"\1" * 32).sign(value)):
        assert not key.public.has_signed(value, other)


def test_stages_phases_and_statuses_from_the_start_to_the_end():
    def note():
        seen.append((table.state().stage, table.state().phase, *table.statuses()))

    table, seen = Table(0), []
    task = table.need()
    table.send("p2", "join", table.joining("p2"))
    with refused("stage_mismatch"):
        table.offer("p2", task)
    note()
    table.send("p1", "join", table.joining("p1", "lead"))
    table.offer("p2", task)
    note()
    table.decide("p2", "charter", table.id)
    note()
    [plan] = table.propose({task: "p2"})
    note()
    assert [ask.kind for ask in table.state("p1").mine.asks] == ["charter", "plan"]
    with refused("stage_mismatch"):
        table.send("p3", "join", table.joining("p3"))
    table.decide("p1", "plan", plan)
    note()
    table.decide("p2", "commitment", table.commit("p2", task))
    note()
    result = table.result("p2", task)
    note()
    assert table.state("p2").mine.tasks[0].can_mark_done
    table.done("p2", task, result)
    table.need()
    table.send("host", "dissolve", {"reason": "completed", "skills_written": []})
    note()
    with refused("stage_mismatch"):
        table.result("p2", task)
    table.send("p2", "leave", {})
    assert seen == [
        ("germinate", "gather", "no offers"),
        ("gather", "work", "no offers"),
        ("gather", "work", "open"),
        ("decide", "decide", "proposed"),
        ("act", "commit", "decided"),
        ("live", "make", "committed"),
        ("live", "live", "committed"),
        ("dissolve", "ended", "done", "withdrawn"),
    ]


def test_a_result_counts_only_under_an_approved_commitment():
    table = Table()
    commitment = table.commit("p2", task := table.assigned())
    early = table.result("p2", task)
    table.decide("p2", "commitment", commitment)
    table.result("p3", task)
    assert table.chain.find(early) and table.state().results == []
    with refused("not_authorized"):
        table.done("p2", task, early)
    first, second = table.result("p2", task), table.result("p2", task, "image", {"url": "x"})
    results = [(one.id, one.replaced_by, one.data) for one in table.state().results]
    assert results == [
        (first, second, {"items": [{"label": "bread", "who": "", "provenance": ""}]}),
        (second, None, '{"url": "x"}'),
    ]
    table.send("host", "charter", table.charter | {"revision": 2})
    table.result("p2", task)
    with refused("not_authorized"):
        table.done("p2", task, second)
    with refused("stale_subject"):
        table.decide("p2", "charter", table.id, 1)
    table.decide("p2", "charter", table.id, 2)
    table.done("p2", task, second)
    table.result("p2", task)
    assert len(table.state().results) == 2


def changed(table, task):
    envelope = table.write("p2", "ripple", {"change": "rain", "invalidates": []})
    table.submit(envelope | {"payload": {"change": "rain", "invalidates": [task]}})


def reused(table, task):
    table.submit(table.people["p2"].signer.write("leave", {}, table.result("p2", task)))


SAY = {"to": "room", "text": "hi", "intent": "ask"}
WRONG = {
    "a narrow offer": ("scope_violation", lambda t, task: t.offer("p2", t.need(), scope=NARROW)),
    "a redaction": (
        "scope_violation",
        lambda t, task: t.send("p2", "say", SAY, scope={"audience": "coalition", "redact": ["payload.text"]}),
    ),
    "the agent's consent": (
        "bad_signature",
        lambda t, task: t.decide("p2", "commitment", t.commit("p2", task), owner=agents_key(t, "p2")),
    ),
    "another's owner": (
        "bad_signature",
        lambda t, task: t.decide("p2", "commitment", t.commit("p2", task), owner=t.people["p1"].owner),
    ),
    "a stale revision": (
        "stale_subject",
        lambda t, task: t.decide("p2", "commitment", t.commit("p2", task), 2),
    ),
    "another's task": ("not_authorized", lambda t, task: t.commit("p3", task)),
    "another's commitment": (
        "not_a_decider",
        lambda t, task: t.decide("p1", "commitment", t.commit("p2", task)),
    ),
    "a changed envelope": ("bad_signature", changed),
    "a reused event id": ("duplicate_mismatch", reused),
    "a second commitment": ("not_authorized", lambda t, task: [t.commit("p2", task) for _ in range(2)]),
    "a second answer": ("not_authorized", lambda t, task: t.decide("p2", "charter", t.id, yes=False)),
    "a helper's plan": (
        "not_a_decider",
        lambda t, task: t.decide("p2", "plan", *t.propose({t.need(): "p2"})),
    ),
    "a late offer": ("stage_mismatch", lambda t, task: t.offer("p3", task)),
    "an early done": ("stage_mismatch", lambda t, task: t.done("p2", task, "x")),
    "another's offer id": (
        "not_authorized",
        lambda t, task: [t.offer(by, t.need(), "mine") for by in ("p2", "p3")],
    ),
    "a wrong withdrawal": (
        "stale_subject",
        lambda t, task: t.commit("p2", task, t.commit("p2", task), status="withdrawn"),
    ),
    "the host's message": (
        "not_authorized",
        lambda t, task: t.send("p1", "charter", t.charter | {"revision": 2}),
    ),
    "a member's message": ("not_authorized", lambda t, task: t.send("host", "say", SAY)),
    "a removal by a member": (
        "not_authorized",
        lambda t, task: t.send("p1", "remove", {"participant": "p2"}),
    ),
    "a stranger removed": (
        "unknown_participant",
        lambda t, task: t.send("host", "remove", {"participant": "p9"}),
    ),
    "deciders of the host's choice": (
        "not_authorized",
        lambda t, task: t.propose({t.need(): "p2"}, deciders=["p2"]),
    ),
    "an unknown plan superseded": (
        "not_authorized",
        lambda t, task: t.send("host", "charter", t.charter | {"revision": 2, "supersedes": [task]}),
    ),
    "a match": ("not_authorized", lambda t, task: t.send("p1", "match", {})),
    "a plan for a stranger": ("not_authorized", lambda t, task: t.propose({t.need(): "p9"})),
    "a skipped revision": (
        "stale_subject",
        lambda t, task: t.send("host", "charter", t.charter | {"revision": 3}),
    ),
    "a leaver": ("unknown_participant", lambda t, task: [t.send("p2", "leave", {}) for _ in range(2)]),
    "another's name": ("unknown_participant", lambda t, task: t.send("p2", "say", SAY, on_behalf_of="p1")),
    "the host's name": ("unknown_participant", lambda t, task: t.send("p2", "tool", {}, on_behalf_of="host")),
    "another coalition": (
        "unknown_participant",
        lambda t, task: t.send("p2", "say", SAY, coalition_id=t.new_id()),
    ),
    "an unknown field": ("schema_invalid", lambda t, task: t.send("p2", "say", SAY | {"loud": True})),
    "its own number": ("schema_invalid", lambda t, task: t.send("p2", "say", SAY, seq=1)),
    "true for a number": ("schema_invalid", lambda t, task: t.commit("p2", task, revision=True)),
    "an unknown cause": ("schema_invalid", lambda t, task: t.send("p2", "say", SAY, causation_id=t.new_id())),
    # Where two rules are broken, the earlier in the draft's order answers.
    "stage before scope": ("stage_mismatch", lambda t, task: t.offer("p3", task, scope=NARROW)),
    "scope before staleness": (
        "scope_violation",
        lambda t, task: t.decide("p2", "charter", t.id, 2, scope=NARROW),
    ),
    "signature before stage": (
        "bad_signature",
        lambda t, task: t.send("p9", "join", t.joining("p9") | {"owner_proof": ""}),
    ),
}


@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_message_is_refused_with_the_drafts_code(name):
    table, (code, act) = Table(), WRONG[name]
    task = table.assigned()
    with refused(code):
        act(table, task)


def test_an_owners_key_is_nobody_elses_and_nobody_joins_twice():
    table = Table(2)
    table.person("p3")
    table.send("p2", "leave", {})
    for owner in (agents_key(table, "p3"), agents_key(table, "p1"), table.people["p2"].owner):
        with refused("not_authorized"):
            table.send("p3", "join", table.joining("p3", owner=owner))
    for by, role in (("p2", "help"), ("p3", "boss")):
        with refused("not_authorized"):
            table.send(by, "join", table.joining(by, role))


def test_a_plan_needs_all_deciders_in_time_and_supersedes_its_set():
    table = Table()
    table.send("host", "charter", table.charter | {"revision": 2, "deciders": ["lead", "p2"]})
    one, two, three = table.need(), table.need(), table.need()
    first, second = table.propose({one: "p2"}, {one: "p3", two: "p3"})
    [other] = table.propose({three: "p3"})
    table.decide("p1", "plan", first)
    table.decide("p2", "plan", second)
    assert table.statuses() == ["proposed"] * 3
    table.decide("p2", "plan", first)
    with refused("stale_subject"):
        table.decide("p1", "plan", second)
    table.now += 101
    assert (
        table.statuses() == ["decided", "no offers", "no offers"]
        and table.log_state.tasks[three].status == "proposed"
    )
    with refused("deadline_exceeded"):
        table.decide("p1", "plan", other)
    table.propose({three: "p2"}, ids=[other], revision=2)
    with refused("stale_subject"):
        table.decide("p1", "plan", other, 1)
    table.decide("p1", "plan", other, 2, yes=False)
    assert table.log_state.tasks[three].status == "negotiating"


def test_a_tension_decides_a_plan_only_if_all_choose_it():
    table = Table()
    for choices, status in (
        (["other", "other"], "negotiating"),
        ([None, "other"], "negotiating"),
        ([None, None], "decided"),
    ):
        [plan] = table.propose({(task := table.need()): "p3"})
        with refused("not_authorized"):
            table.tension([task], [plan, "other"], ["p2"])
        tension = table.tension([task], [plan, "other"], ["p1", "p2"])
        for by, choice in zip(("p1", "p2"), choices, strict=True):
            table.decide(by, "tension_option", tension, choice=choice or plan)
        assert table.log_state.tasks[task].status == status and not table.log_state.undecided


@pytest.mark.parametrize("cause", ["refusal", "withdrawal", "ripple", "leaving", "task"])
def test_a_setback_reopens_its_own_task_alone(cause):
    table = Table()
    table.committed("p3")
    commitment = table.commit("p2", task := table.assigned())
    {
        "refusal": lambda: table.decide("p2", "commitment", commitment, yes=False),
        "withdrawal": lambda: table.commit("p2", task, commitment, status="withdrawn", revision=1.0),
        "ripple": lambda: table.send("p1", "ripple", {"change": "rain", "invalidates": [task]}),
        "leaving": lambda: table.send("p2", "leave", {}),
        "task": lambda: table.decide("p2", "task", task, 4, yes=False),
    }[cause]()
    assert [one.status for one in table.log_state.tasks.values()] == ["committed", "negotiating"]
    table.assigned("p1", task)
    with refused({"refusal": "not_authorized", "leaving": "unknown_participant"}.get(cause, "stale_subject")):
        table.decide("p2", "commitment", commitment)


def test_an_offer_counts_until_it_lapses_moves_or_is_suspended():
    table = Table()
    one, two = table.need(), table.need()
    table.offer("p1", one, valid_s=5)
    for task in (one, two):
        table.offer("p2", task, "moved")
    assert [need.offers for need in table.state().needs] == [1, 1]
    table.now += 6
    assert [need.offers for need in table.state().needs] == [0, 1]
    table.send("host", "charter", table.charter | {"revision": 2})
    assert [need.offers for need in table.state().needs] == [0, 0]


@pytest.mark.limit("An envelope; a card", "A coalition's log", "Seats; participants; needs; plans")
def test_a_log_has_limits_and_can_always_be_left(monkeypatch):
    assert (chains.FOR_A_MEMBER_MAX, chains.IN_ALL_MAX) == ((5000, 2**23), (100_000, 2**27))
    assert transitions.PARTICIPANTS_MAX == transitions.NEEDS_MAX == 1000
    monkeypatch.setattr(transitions, "PARTICIPANTS_MAX", 3)
    monkeypatch.setattr(transitions, "NEEDS_MAX", 1)
    table = Table()
    task = table.need()
    for act in (table.need, lambda: table.send("p4", "join", table.joining("p4"))):
        with refused("budget_exhausted"):
            act()
    for act in (
        lambda: table.result("p1", task, data="x" * 65536),
        lambda: table.propose(*[{task: "p1"}] * 9),
    ):
        with refused("schema_invalid"):
            act()
    table.people["p4"].card["name"] = "x" * 16384
    with pytest.raises(Refused, match="over 16384 bytes"):
        table.send("p4", "join", table.joining("p4"))
    for name, limits in (
        ("FOR_A_MEMBER_MAX", (2, 2**23)),
        ("FOR_A_MEMBER_MAX", (9, 2000)),
        ("IN_ALL_MAX", (8, 2**27)),
    ):
        with monkeypatch.context() as patch, refused("budget_exhausted"):
            patch.setattr(chains, name, limits)
            table.send("p1", "say", SAY)
    monkeypatch.setattr(chains, "IN_ALL_MAX", (0, 0))
    table.send("p1", "leave", {})
    table.send("host", "remove", {"participant": "p2"})


def test_a_log_in_which_members_acted_without_the_charter_keeps_its_meaning():
    def replayed():
        state = replay(table.chain.records, host=table.people["host"].aid)
        return [need.status for need in state.needs]

    table = Table()
    task = table.committed()
    [plan] = table.propose({table.need(): "p3"})
    table.send("host", "charter", table.charter | {"revision": 2, "deciders": ["lead", "help"]})
    assert replayed() == ["committed", "proposed"]
    table.decide("p1", "plan", plan)
    table.send("p3", "ripple", {"change": "rain", "invalidates": [task]})
    assert replayed() == ["no offers", "decided"]
    table.decide("p1", "charter", table.id, 2)
    table.assigned("p1", task)
    assert replayed() == ["proposed", "decided"]


def test_a_replay_exposes_a_log_that_is_not_the_hosts_own():
    table = Table()
    table.committed()
    log, host = table.chain.records, table.people["host"]
    receipt = host.signer.write(
        "receipt",
        {"coalition_id": table.id, "seq": len(log), "head_hash": table.chain.hashes[-1]},
        table.new_id(),
    )
    assert replay(log, host=host.aid, receipts=[receipt], viewer="p2") == table.state("p2")

    def last(**changes):
        return [*log[:-1], {"envelope": log[-1]["envelope"] | changes}]

    again = {"envelope": log[-1]["envelope"] | {"seq": len(log) + 1, "prev_hash": table.chain.hashes[-1]}}
    for forged, words in [
        (log[:-1], "has signed for"),
        (last(ts=table.time(1)), "rewritten or forked"),
        (last(ts=table.time(-1)), "dated before"),
        (last(payload=log[-1]["envelope"]["payload"] | {"consent": False}), "`sig` is wrong"),
        ([*log[:3], *log[4:]], "does not follow"),
        ([*log, again], "twice"),
        ([log[0], {**log[1], "card": table.people["p2"].card}], "card is refused"),
        ([*log, None], "is an object"),
        (log[1:], "does not begin"),
        ([], "does not begin"),
        (Table().chain.records, "This log's host"),
    ]:
        with pytest.raises(HostFaulty, match=words):
            replay(forged, host=host.aid, receipts=[receipt])
    with pytest.raises(HostFaulty, match="no receipt"):
        replay(log, host=host.aid, receipts=[receipt | {"event_id": table.new_id()}])


def any_move(table, random):
    """Mostly what somebody might really send, with a part of it wrong now and then."""
    log_state, by = table.log_state, random.choice(["p1", "p2", "p3"])
    id = random.choice(list(log_state.tasks))
    task, wrong = log_state.tasks[id], lambda: random.random() < 0.1
    holder = by if wrong() or not task.assignee else task.assignee
    asks = table.state(by).mine.asks
    subjects = [(ask.kind, ask.id, ask.revision) for ask in asks] * 9 + [("task", id, task.revision)]
    subjects += [("commitment", one, 1) for one in list(log_state.commitments)[-2:]]
    kind, subject, revision = random.choice(subjects)
    choice = random.choice(list(log_state.decisions[subject].options)) if kind == "tension_option" else None
    owner = random.choice([agents_key(table, by), table.people["p1"].owner]) if wrong() else None
    moves = {
        lambda: table.decide(
            by, kind, subject, revision + wrong(), yes=not wrong(), choice=choice, owner=owner
        ): 40,
        lambda: table.offer(by, id, random.choice("abc")): 4,
        lambda: table.propose(
            *(dict.fromkeys([id, random.choice(list(log_state.tasks))], by) for _ in range(2))
        ): 10,
        lambda: table.tension([id], [*task.decisions[:1], "a", "b"]): 1,
        lambda: table.commit(holder, id): 15,
        lambda: table.commit(holder, id, task.commitment, status="withdrawn", revision=1): 1,
        lambda: table.result(holder, id): 10,
        lambda: table.done(holder, id, log_state.results[-1].id if log_state.results else "x"): 5,
        lambda: table.send(by, "ripple", {"change": "", "invalidates": [id]}): 1,
        lambda: table.send(
            "host", "charter", table.charter | {"revision": log_state.charter.revision + 1}
        ): 0.5,
        lambda: table.submit(random.choice(table.chain.records)["envelope"]): 1,
        lambda: table.send(by, "leave", {}): 0.3,
        lambda: table.send("host", "remove", {"participant": by}): 0.2,
        lambda: table.propose({id: by}, deciders=log_state.deciders()): 2,
        table.need: 1,
    }
    random.choices(list(moves), list(moves.values()))[0]()


def is_owners(table, envelope):
    """Checked without our own signing code."""

    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    by, payload = envelope["on_behalf_of"], dict(envelope["payload"])
    header, _, signature = payload.pop("consent_sig").partition("..")
    signed = rfc8785.dumps({"coalition_id": table.id, "participant": by, **payload})
    key = Ed25519PublicKey.from_public_bytes(table.people[by].owner._key.public.public)
    key.verify(base64.urlsafe_b64decode(signature + "=="), header.encode() + b"." + encoded(signed))
    return payload["consent"]


@pytest.mark.scaled
def test_any_messages_leave_host_and_replica_alike_and_approve_nothing_unsigned(scale):
    @settings(max_examples=scale(12, 1000), deadline=None, derandomize=True, database=None)
    @given(st.integers())
    def play(seed):
        table, random = Table(seed=seed), Random(seed)
        table.need(), table.need()
        replica = Chain.of(table.chain.records)
        for _ in range(120):
            table.now += random.choice([0] * 20 + [1, 60])
            table.log_state.expire(table.now)  # as a refused message makes the host do, and never a replica
            before = (
                copy.copy(table.log_state.status_counts),
                [task.revision for task in table.log_state.tasks.values()],
            )
            try:
                any_move(table, random)
            except Refused as refusal:
                seen[refusal.code] += 1
                assert before == (
                    table.log_state.status_counts,
                    [task.revision for task in table.log_state.tasks.values()],
                )
            for record in table.chain.records[len(replica.records) :]:
                replica.take(json.loads(json.dumps(record)))
            assert replica.state(by := random.choice(["p1", "p2", "p3"]), table.now, {}) == table.state(by)
            for task in table.log_state.tasks.values():
                assert (task.status == "proposed") == bool(task.decisions)
                if task.status in ("committed", "done") and task.commitment not in checked:
                    envelopes = [one["envelope"] for one in table.chain.records]
                    [answer] = [one for one in envelopes if one["payload"].get("choice") == task.commitment]
                    assert answer["on_behalf_of"] == task.assignee and is_owners(table, answer)
                    checked.add(task.commitment)
        replica.log_state.expire(table.now)
        assert replica.log_state == table.log_state and replica.hashes == table.chain.hashes
        seen.update(+table.log_state.status_counts)

    seen, checked = Counter(), set()
    play()
    assert checked and seen.keys() >= {
        "done",
        "bad_signature",
        "stale_subject",
        "not_a_decider",
        "stage_mismatch",
    }


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.randoms(use_true_random=True))
def test_the_planner_covers_the_most_needs_at_the_least_cost(random):
    def score(offers):
        return -len(offers), sum(one.money for one in offers), sum(one.minutes for one in offers)

    room, held = {by: random.randint(1, 3) for by in "abc"}, {"a": random.randint(0, 2)}
    offers = [
        Offer(need, by, room[by], random.randint(0, 3), random.randint(0, 3), "low")
        for need, by in itertools.product("wxyz", "abc")
        if random.random() < 0.6
    ]
    choices = itertools.product(*([None, *(one for one in offers if one.need_id == need)] for need in "wxyz"))
    fitting = [
        taken
        for taken in ([*filter(None, choice)] for choice in choices)
        if all(count + held.get(by, 0) <= room[by] for by, count in Counter(one.by for one in taken).items())
    ]
    [plan] = least_cost(offers, held) or [{}]
    chosen = [one for one in offers if plan.get(one.need_id) == one.by]
    assert chosen in fitting
    assert score(chosen) == min(map(score, fitting))


@pytest.mark.parametrize("time", ["2100-01-01T24:00:00Z", "2100-01-01T00:00:00+00:99"])
def test_a_time_is_rfc_3339s_whatever_this_python_would_take(time):
    table = Table(members=0)
    with refused("schema_invalid"):
        table.send("host", "charter", table.charter | {"revision": 2, "deadline": time})
