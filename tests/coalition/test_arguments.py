"""Every public call of `a2al.coalition` names a wrong argument, before it stores or sends anything."""

import inspect
import json
from datetime import UTC, datetime

import pytest

import a2al.coalition
from a2al.coalition import (
    Charter,
    Consent,
    Host,
    Member,
    Offer,
    OwnerKey,
    Question,
    Refused,
    join,
    least_cost,
    open_host,
    read_mirror,
    replay,
)
from tests.support.coalition_fixtures import CHARTER, LIST, assign, circle

EARLY, LATE = datetime(2100, 1, 1, tzinfo=UTC), datetime(2101, 1, 1, tzinfo=UTC)


async def is_async(state):
    return False


def calls(host, member, task, folder):
    """Each call, with right arguments, and then values of the right type that are wrong all the same."""
    key, question, agent = member.owner.key, member.owner.questions[-1], host.agent
    asked = {name: getattr(question, name) for name in inspect.signature(Question).parameters}
    offer = {"need_id": task, "by": "p1", "capacity": 1, "money": 0, "minutes": 0, "effort": "low"}
    terms = {"capacity": [0, True], "money": [-1, 2**53, 1.5], "minutes": [-1], "effort": ["huge"]}
    waiting = {"condition": [is_async, lambda: True], "timeout": ["1", float("nan")]}
    yield (
        Charter,
        {"goal": "A trip"},
        {"goal": [" ", "\ud800"], "roles": [{}, {"": 1}, {"a": 0}, {"a": "1"}], "required": ["p1", [1]]}
        | {"deciders": ["boss"], "deadline": [datetime.min, "soon"]},
    )
    yield Question, asked, {"kind": ["poem"], "revision": [0]}
    yield Consent, {"approved": True, "signed": {}}, {"approved": ["no"]}
    yield Offer, offer, terms
    yield least_cost, {"offers": [Offer(**offer)], "held": {}}, {"offers": [[offer]], "held": [{"p1": "1"}]}
    yield OwnerKey, {"seed": bytes(32)}, {"seed": [b"short", "00" * 32]}
    yield OwnerKey.load, {"path": folder / "key"}, {"path": [""]}
    yield key.save, {"path": folder / "key"}, {"path": [""]}
    yield key.approve, {"question": question}, {"option": ["other"]}
    yield key.refuse, {"question": question}, {}
    yield read_mirror, {"agent": agent, "link": host.mirror}, {}
    yield (
        replay,
        {"log": host.log, "host": agent.aid},
        {"log": [json.dumps(host.log)], "host": ["me"], "receipts": [member.receipts[0]], "viewer": ["Ada"]},
    )
    yield (
        open_host,
        {"agent": agent, "charter": CHARTER, "data_dir": folder},
        {"planner": [lambda offers: []], "invitations_only": ["no"], "url": ["example.org", "https://"]},
    )
    yield (
        join,
        {"agent": agent, "host": agent.aid, "code": host.code, "data_dir": folder, "owner": key.approve},
        {"host": ["me"], "code": ["ABC"], "owner": [key], "name": ["x" * 65, "\n"], "role": ["x" * 129]}
        | {"trust_feed": ["false"]},
    )
    yield host.history, {}, {"after": [-1, "0"]}
    yield host.wait_for, {"condition": bool}, waiting
    yield host.invite, {}, {"role": ["boss"]}
    yield host.change_code, {}, {"stop": ["no"]}
    yield host.revise, {"charter": CHARTER}, {}
    yield host.remove, {"participant": "p1"}, {"participant": ["Ada", "host", host.state.seats[0]]}
    yield host.need, {"title": "Cook"}, {"title": ["a\nb"], "kind": ["poem", []], "window": [(LATE, EARLY)]}
    yield host.propose, {}, {"lifetime": [-1, "1h"]}
    yield (
        host.tension,
        {"needs": [task], "options": {"a": "One", "b": "Two"}},
        {"needs": [[], ["Shop"]], "options": [["a", "b"], {"a": "One"}, {"a": 1, "b": 2}], "lifetime": [-1]},
    )
    yield host.dissolve, {}, {"reason": ["bored"]}
    yield member.history, {}, {"after": [-1, "0"]}
    yield member.wait_for, {"condition": bool}, waiting
    yield member.decide, {"ask": None}, {"ask": [question]}
    yield member.offer, {"need_id": task}, terms | {"need_id": ["Shop"], "lifetime": [-1]}
    for call in (member.commit, member.withdraw, member.done):
        yield call, {"task_id": task}, {"task_id": ["Shop"]}
    yield (
        member.publish,
        {"task_id": task, "kind": "list", "data": LIST},
        {"kind": ["poem"], "data": [{}, "bread"], "source": ["me"], "sources": [["a book"]]},
    )
    yield member.ripple, {"change": "Rain", "task_ids": [task]}, {"task_ids": [["Shop"]]}
    yield (
        member.say,
        {"text": "Hi"},
        {"text": ["", "x" * 281], "to": [""], "intent": ["shout"], "reply_to": ["1"]},
    )
    yield member.leave, {}, {}
    yield member.send, {"type": "say", "payload": {}}, {"payload": [{"text": b"Hi"}]}
    yield member.audit, {}, {}


async def run(call, arguments):
    result = call(**arguments)
    if hasattr(result, "__aenter__"):
        async with result:
            pass
    elif inspect.isawaitable(result):
        await result


@pytest.mark.slow
async def test_a_wrong_argument_is_named_and_nothing_is_done(network, tmp_path):
    def counting(app):
        async def wrapped(scope, receive, send):
            if scope["method"] == "POST":
                posts.append(scope["path"])
            await app(scope, receive, send)

        return wrapped

    posts, tried, unnamed = [], set(), []
    async with circle(network, 1, wrap=counting) as (host, member):
        task = await assign(host, member, member)
        await member.commit(task)
        before = len(posts), len(member.owner.questions), host.log, host.code
        for call, right, wrong in calls(host, member, task, tmp_path / "unused"):
            tried.add(call.__qualname__)
            for name in inspect.signature(call).parameters:
                for value in [object(), *wrong.get(name, [])]:
                    try:
                        await run(call, right | {name: value})
                        outcome = "it was accepted"
                    except (TypeError, ValueError) as error:
                        outcome = str(error)
                    if f"`{name}" not in outcome:
                        unnamed.append((call.__qualname__, name, value, outcome))
        assert unnamed == []
        with pytest.raises(Refused) as caught:
            await member.say("x" * 281)
        assert caught.value.code == "schema_invalid"
        assert (len(posts), len(member.owner.questions), host.log, host.code) == before
    assert list(tmp_path.iterdir()) == []

    public = [
        one for name in a2al.coalition.__all__ if inspect.isfunction(one := getattr(a2al.coalition, name))
    ]
    for kind in (Host, Member, OwnerKey):
        public += [getattr(kind, name) for name in vars(kind) if not name.startswith("_")]
    with_arguments = [
        one for one in public if callable(one) and inspect.signature(one).parameters.keys() - {"self"}
    ]
    assert {one.__qualname__ for one in with_arguments} <= tried
