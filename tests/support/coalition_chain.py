"""A coalition with no network: the host's chain, and everybody's keys."""

import json
from random import Random
from types import SimpleNamespace

import a2al
from a2al._app_support import canonical_json as documents
from a2al.coalition import OwnerKey, Question
from a2al.coalition._rules import cards, messages, values
from a2al.coalition._rules.chain import Chain
from a2al.coalition._rules.values import JwsKey

LIST = {"items": [{"label": "bread"}]}


class Table:
    """`p1` leads and decides. The others help. Each has joined and accepted the charter."""

    def __init__(self, members=3, seed=0):
        self.random, self.now = Random(seed), 4e9
        self.id, self.people = self.new_id(), {}
        host = self.person("host")
        roles = [{"id": "lead", "required": True}, {"id": "help"}]
        self.charter = {"goal": "A trip", "roles": roles, "rules": [], "deciders": ["lead"], "revision": 1}
        self.charter |= {"deadline": self.time(10**7), "created_at": self.time()}
        envelope = self.write("host", "charter", self.charter)
        self.chain = Chain(host.card, envelope, self.now)
        self.submit(envelope)
        self.log_state = self.chain.log_state
        for number in range(1, members + 1):
            self.send(by := f"p{number}", "join", self.joining(by, "help" if number > 1 else "lead"))
            self.decide(by, "charter", self.id)

    def new_id(self):
        return values.ulid(self.now, self.random.randbytes(10))

    def time(self, ahead=0):
        return documents.timestamp(self.now + ahead)

    def person(self, name):
        identity, is_host, seed = a2al.Identity.generate(), name == "host", self.random.randbytes(32)
        key, url = JwsKey.from_seed("host" if is_host else "agent", seed), cards.url_of(identity.aid)
        tie = identity.sign(cards.tied_content(url, key.public), purpose=cards.TIE)
        card = cards.write(name, "host" if is_host else "member", key, "", tie)
        signer, owner = messages.EnvelopeSigner(key, self.id, url, name), OwnerKey(self.random.randbytes(32))
        self.people[name] = SimpleNamespace(
            aid=identity.aid, seed=seed, signer=signer, card=card, owner=owner
        )
        return self.people[name]

    def question(self, by, kind, id, revision=1, choice=None):
        content = {"options": [{"option_id": choice}]}
        return Question(kind, "", content, id, revision, self.id, by, self.people[by].signer.card_url)

    def joining(self, by, role="help", owner=None):
        person = self.people.get(by) or self.person(by)
        proof = (owner or person.owner).approve(self.question(by, "join", self.id)).signed
        return {
            "card_url": person.signer.card_url,
            "roles_requested": [role],
            "surfaces": [],
            "vault": "local",
        } | proof

    def write(self, by, type, payload, **more):
        return self.people[by].signer.write(type, payload, self.new_id(), **more)

    def submit(self, envelope):
        card = next(
            (one.card for one in self.people.values() if one.signer.card_url == envelope["sender"]), None
        )
        if not self.chain.repeated(envelope):
            self.chain.append(self.chain.check(envelope, self.time(), card))
        return envelope["event_id"]

    def send(self, by, type, payload, **more):
        return self.submit(self.write(by, type, payload, **more))

    def decide(self, by, kind, id, revision=1, *, yes=True, choice=None, owner=None, **more):
        key, question = owner or self.people[by].owner, self.question(by, kind, id, revision, choice)
        return self.send(
            by,
            "decide",
            (key.approve(question, option=choice) if yes else key.refuse(question)).signed,
            **more,
        )

    def need(self):
        window = {"start": self.time(), "end": self.time(9)}
        self.send(
            "host",
            "need",
            {"need_id": (id := self.new_id()), "description": "Shop", "requirements": [], "window": window},
        )
        return id

    def offer(self, by, task, id=None, valid_s=1000, **more):
        terms = {
            "capacity": 1,
            "cost": {"minutes": 1, "money": 0, "effort": "low"},
            "valid_until": self.time(valid_s),
        }
        return self.send(
            by,
            "offer",
            {"offer_id": id or self.new_id(), "target": {"kind": "need", "id": task}, **terms},
            **more,
        )

    def propose(self, *plans, ids=None, revision=1, **more):
        ids = ids or [self.new_id() for _ in plans]
        written = [
            {"plan_id": id, "revision": revision, "objective_scores": {}}
            | {"assignments": [{"task_id": task, "assignee": to} for task, to in plan.items()]}
            for id, plan in zip(ids, plans, strict=True)
        ]
        payload = {"proposal_set_id": "s", "decision_deadline": self.time(100), "plans": written}
        self.send("host", "propose", payload | more)
        return ids

    def tension(self, tasks, options, deciders=("lead",)):
        payload = {"tension_id": (id := self.new_id()), "revision": 1, "task_ids": tasks, "tradeoffs": []}
        payload |= {
            "options": [{"option_id": one, "summary": ""} for one in options],
            "deciders": list(deciders),
        }
        self.send("host", "tension", {**payload, "decision_deadline": self.time(100)})
        return id

    def commit(self, by, task, id=None, **changes):
        self.send(
            by,
            "commit",
            {"commitment_id": (id := id or self.new_id()), "task_id": task, "status": "pending"} | changes,
        )
        return id

    def result(self, by, task, kind="list", data=LIST):
        content = {"result": 1, "need_id": task, "kind": kind, "title": "", "source": "rules", "sources": []}
        return self.send(
            by,
            "observe",
            {"source": "document", "content": json.dumps({**content, "components": [], "data": data})},
        )

    def done(self, by, task, result):
        return self.send(
            by, "done", {"task_id": task, "evidence": [{"kind": "result", "ref": result, "verified_by": by}]}
        )

    def assigned(self, to="p2", task=None):
        self.decide("p1", "plan", *self.propose({(task := task or self.need()): to}))
        return task

    def committed(self, to="p2", task=None):
        self.decide(to, "commitment", self.commit(to, task := self.assigned(to, task)))
        return task

    def state(self, viewer=None):
        return self.chain.state(viewer, self.now, {})

    def statuses(self):
        return [need.status for need in self.state().needs]
