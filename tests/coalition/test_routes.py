"""A host's routes, as other programs use them: the door, A2A and the feed."""

import json
import os

import anyio
import httpx2
import jsonpatch
import pydantic
import pytest
from ag_ui.core import Event

from a2al.coalition import Charter, OwnerKey, Question, replay
from a2al.coalition import _wire as a2a
from a2al.coalition._member.startup import _introduction
from a2al.coalition._rules import cards, values
from a2al.coalition._rules.messages import EXTENSION, MEDIA_TYPE, EnvelopeSigner
from a2al.coalition._rules.values import JwsKey
from tests.support.agents import pair
from tests.support.coalition_fixtures import LIST, assign, circle, hosting

os.environ.setdefault("OTEL_INSTRUMENTATION_A2A_SDK_ENABLED", "false")
SAY = {"to": "room", "text": "hi", "intent": "ask"}


class Visitor:
    """An agent that speaks to the host by hand."""

    def __init__(self, agent, host):
        self.agent, self.host, self.key = agent, host, JwsKey.from_seed("agent", os.urandom(32))
        self.request, self.owner = _introduction(agent, self.key, "Visitor"), OwnerKey.generate()

    async def knock(self, path="/v1/door/join", headers=None, **changes):
        request = {"code": self.host.code, **self.request, **changes}
        answer = await self.agent.fetch(self.host.agent.aid, path, json=request, headers=headers)
        if answer.is_success:
            self.seat = answer.json()
            self.signer = EnvelopeSigner(
                self.key, self.host.id, self.request["card_url"], self.seat["participant"]
            )
            self.headers = {"authorization": f"Bearer {self.seat['token']}", **a2a.HEADERS}
        return answer.status_code

    def write(self, type, payload, **more):
        return self.signer.write(type, payload, values.ulid(0, os.urandom(10)), **more)

    def joining(self, role=None):
        question = Question(
            "join", "", {}, "", 1, self.host.id, self.signer.participant, self.signer.card_url
        )
        payload = {
            "card_url": self.signer.card_url,
            "roles_requested": [role or self.seat["role"]],
            "surfaces": [],
            "vault": "local",
        }
        return self.write("join", payload | self.owner.approve(question).signed)

    async def post(self, request, **headers):
        return await self.agent.fetch(
            self.host.agent.aid, "/a2a", json=request, headers=self.headers | headers
        )

    async def send(self, envelope, **headers):
        """The envelopes of the answer."""
        status = (await self.post(a2a.write_call(envelope), **headers)).json()["result"]["task"]["status"]
        parts = [part["data"] for part in status["message"]["parts"]]
        assert status["state"] == ("TASK_STATE_COMPLETED" if parts[1:] else "TASK_STATE_REJECTED")
        return parts

    async def refusal(self, envelope, **headers):
        [error] = await self.send(envelope, **headers)
        assert error["payload"]["ref"] == envelope["event_id"]
        return error["payload"]["code"]


async def visitors(host, count):
    return [Visitor(await host.node.agent(f"visitor {number}"), host) for number in range(count)]


def outsider(host, url="https://host.example"):
    return httpx2.AsyncClient(transport=httpx2.ASGITransport(host), base_url=url)


@pytest.mark.limit("The door")
async def test_the_door_holds_a_seat_for_five_minutes_and_spends_none_on_a_bad_card(network):
    async with circle(network, 0) as (host,), outsider(host) as outside:
        one, two, three, late = await visitors(host, 4)
        card, stolen = one.request["card"], JwsKey.from_seed("agent", bytes(32))
        tie = card["capabilities"]["extensions"][1]["params"]["signature"]
        for changes in [
            {"card": card | {"name": "Other"}},
            {"card": card | {"signatures": []}},
            {"card": cards.write("Thief", "member", stolen, "", tie)},
            {"card": cards.write("Host", "host", one.key, "", tie)},
            {"card_url": "https://one.example/card.json"},
            {"display_name": "\x1b[2J"},
            two.request,
        ]:
            assert await one.knock(**changes) == 400
        assert await one.knock(code="ABC-DEFG") == 404
        assert (await outside.get(f"/v1/door/{host.code}")).json()["filled"] == 0
        assert await one.knock(code=host.code.lower(), role="help") == await two.knock(role="help") == 200
        assert (await three.knock(role="help"), three.seat["role"], await late.knock()) == (200, "lead", 409)
        assert [await one.knock(code="ABC-DEFG") for _ in range(2)] == [404, 429]
        assert await two.refusal(two.joining("lead")) == "not_authorized"
        await anyio.sleep(290)
        await two.send(two.joining())
        await anyio.sleep(20)
        assert (await three.post(a2a.write_call(three.joining()))).status_code == 401
        assert (await late.knock(), late.seat["participant"], await two.knock()) == (200, "p4", 400)
        door = (await outside.get(f"/v1/door/{host.code}")).json()
        assert (door["seats"], door["filled"], [role["open"] for role in door["roles"]]) == (3, 2, [0, 1])
        await anyio.sleep(60)
        tries = [
            await (await host.node.agent(f"crowd {number // 10}")).fetch(
                host.agent.aid, f"/v1/door/{host.code}"
            )
            for number in range(40)
        ]
        assert 30 <= [one.status_code for one in tries].index(429) < 40
        old = host.code
        await host.change_code()
        assert (await three.knock(code=old), await three.knock()) == (404, 200)


async def test_no_other_site_may_knock_and_a_card_with_no_aid_may_on_a_port(network):
    request = {
        "card_url": "https://one.example/card",
        "card": cards.write("One", "member", JwsKey.from_seed("k", bytes(32)), "", ""),
    }
    async with circle(network, 0) as (host,):
        for url, origin, status in [
            ("http://127.0.0.1:80", None, 403),
            ("http://localhost:8000", "http://localhost:8001", 403),
            ("http://localhost:8000", "http://localhost:8000", 200),
            ("https://host.example", "https://other.example", 403),
            ("https://host.example", None, 200),
        ]:
            async with outsider(host, url) as outside:
                answer = await outside.post(
                    "/v1/door/join",
                    json={"code": host.code, **request},
                    headers={"origin": origin} if origin else {},
                )
                assert answer.status_code == status
        [one] = await visitors(host, 1)
        assert await one.knock(headers={"origin": "https://other.example"}) == 403


async def test_an_invitation_is_for_one_seat(network):
    async with circle(network, 0, invitations_only=True) as (host,):
        one, two = await visitors(host, 2)
        redeem = {"path": "/invitations/redeem", "invitation": await host.invite(role="help")}
        assert await one.knock(code="") == await one.knock(**redeem | {"invitation": "other"}) == 404
        assert (await one.knock(**redeem, role="lead"), one.seat["role"], await two.knock(**redeem)) == (
            200,
            "help",
            404,
        )
        await anyio.sleep(301)
        assert await two.knock(**redeem) == 200
        await two.send(two.joining())
        await anyio.sleep(301)
        assert await one.knock(**redeem) == 404


async def test_a_message_is_answered_as_the_draft_says(network):
    async with circle(network, 1) as (host, _):
        [one] = await visitors(host, 1)
        await one.knock()
        assert await one.refusal(one.write("say", SAY)) == "unknown_participant"
        for path in ("/v1/log", "/v1/feed"):
            assert (await one.agent.fetch(host.agent.aid, path, headers=one.headers)).status_code == 403
        envelope = one.joining()
        assert await one.refusal(envelope, **{"a2a-extensions": "other"}) == "extension_not_activated"
        assert (
            await one.refusal(envelope | {"sender": host.log[1]["envelope"]["sender"]}) == "sender_mismatch"
        )
        assert await one.refusal(envelope | {"on_behalf_of": "p7"}) == "unknown_participant"
        for key in (JwsKey.from_seed("agent", bytes(32)), JwsKey("other", one.key._key)):
            signed = {name: value for name, value in envelope.items() if name != "sig"}
            assert await one.refusal(signed | {"sig": key.sign(signed)}) == "bad_signature"
        logged, receipt = await one.send(envelope)  # so a refusal has not used up its id
        await host.need("Later")
        assert await one.send(envelope) == await one.send(logged) == [logged, receipt]
        [error] = await one.send(envelope | {"scope": {"audience": "host"}})
        assert error["payload"] == {"code": "duplicate_mismatch", "detail": {}, "ref": envelope["event_id"]}
        call = a2a.write_call(envelope)
        for request, headers, code in [
            (call, {"a2a-version": "0.3"}, -32009),
            (call | {"method": "GetTask"}, {}, -32601),
            (call | {"params": {}}, {}, -32602),
            ([call], {}, -32600),
            (call | {"id": 2**60}, {}, -32700),
        ]:
            assert (await one.post(request, **headers)).json()["error"]["code"] == code
        assert (await one.post(call, authorization="Bearer other")).status_code == 401


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_the_sdk_verifies_our_cards_and_carries_envelopes():
    from a2a.client import ClientConfig, create_client
    from a2a.types import AgentCard, SendMessageRequest, TaskState
    from a2a.utils.signing import create_agent_card_signer, create_signature_verifier
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from google.protobuf.json_format import MessageToDict, ParseDict
    from jwt import PyJWK

    def verifier(jwk):
        return create_signature_verifier(lambda kid, jku: PyJWK(jwk, "EdDSA"), ["EdDSA"])

    async def carry(envelope):
        message = {"messageId": "m", "contextId": host.id, "role": "ROLE_USER", "extensions": [EXTENSION]}
        request = ParseDict(
            {"message": message | {"parts": [{"data": envelope, "mediaType": MEDIA_TYPE}]}},
            SendMessageRequest(),
        )
        [reply] = [reply async for reply in client.send_message(request)]
        assert reply.task.status.state == TaskState.TASK_STATE_COMPLETED
        return [MessageToDict(part.data) for part in reply.task.status.message.parts]

    async with (
        pair(app=None) as (alice, bob),
        hosting(bob, charter=Charter("A trip")) as host,
        alice.http_client() as http,
    ):
        host.agent = bob
        verifier((one := Visitor(alice, host)).key.public.jwk)(
            card := ParseDict(one.request["card"], AgentCard())
        )
        del card.signatures[:]
        secret = Ed25519PrivateKey.from_private_bytes(one.key._key.seed)
        create_agent_card_signer(
            secret, {"alg": "EdDSA", "kid": "agent", "typ": "JOSE", "jku": "https://x.example"}
        )(card)
        assert await one.knock(card=MessageToDict(card)) == 200
        http.headers.update({name: one.headers[name] for name in ("authorization", "a2a-extensions")})
        config = ClientConfig(httpx_client=http)
        client = await create_client(
            f"a2al://{bob.aid}", config, signature_verifier=verifier(one.seat["host_key"])
        )
        await carry(one.joining())
        terms = {
            "capacity": 2,
            "cost": {"minutes": 7, "money": 0, "effort": "low"},
            "valid_until": "2100-01-01T00:00:00Z",
        }
        logged, receipt = await carry(
            one.write(
                "offer", {"offer_id": "o", "target": {"kind": "need", "id": await host.need("Shop")}, **terms}
            )
        )
        assert (logged["seq"], receipt["payload"]["seq"]) == (4, 4)
        assert replay(host.log, host=bob.aid, receipts=[receipt]).needs[0].title == "Shop"


@pytest.mark.limit("Reads of the feed and the log")
@pytest.mark.slow
async def test_the_feed_is_ag_ui_and_its_patches_keep_up_with_the_state(network):
    async def listen():
        async with (
            agent.http_client(timeout=20) as http,
            http.stream("GET", f"a2al://{host.agent.aid}/v1/feed", headers=headers) as feed,
        ):
            async for line in feed.aiter_lines():
                frames.extend([line] * bool(line))

    def patched():
        state = None
        for frame in frames:
            if not frame.startswith(":"):
                pydantic.TypeAdapter(Event).validate_json(data := frame.removeprefix("data: "))
                event = json.loads(data)
                state = event.get("snapshot") or jsonpatch.apply_patch(state, event.get("delta", []))
        return state

    async def check():
        await anyio.sleep(16)
        events = {event.pop("id"): event for event in member.history()}
        assert patched() == {"events": events, "room": member.state.model_dump()}

    async with circle(network) as (host, lead, member), anyio.create_task_group() as group:
        frames, headers, agent = [], member._source._client._headers, await host.node.agent("reader")
        group.start_soon(listen)
        await check()
        await member.commit(task := await assign(host, lead, member))
        await check()
        for _ in range(2):
            await member.publish(task, "list", LIST)
        await member.offer(await host.need("More"), capacity=2)
        await host.propose(lifetime=20)
        await check()
        await check()
        assert patched()["room"]["phase"] == "work"  # by an expiry, with no event
        await anyio.sleep(600)
        types = [json.loads(frame[6:])["type"] for frame in frames if frame.startswith("data: ")]
        assert (
            types[:2] + types[-1:] == ["RUN_STARTED", "STATE_SNAPSHOT", "RUN_FINISHED"]
            and ": still here" in frames
        )

        async def poll():
            path = f"/v1/log?after={len(host.log)}&wait=999"
            statuses.append(
                (await agent.fetch(host.agent.aid, path, headers=headers, timeout=61)).status_code
            )

        statuses = []
        async with anyio.create_task_group() as pollers:
            for _ in range(8):
                pollers.start_soon(poll)
        assert sorted(statuses) == [200] * 7 + [429]  # and the member itself has one


@pytest.mark.limit("Reads of the feed and the log")
@pytest.mark.slow
async def test_a_member_that_reads_without_pause_is_slowed_and_nobody_else(network):
    async def seconds_for(count, member):
        began, headers = anyio.current_time(), member._source._client._headers
        for _ in range(count):
            assert (await agent.fetch(host.agent.aid, "/v1/log", headers=headers)).is_success
        return anyio.current_time() - began

    async with circle(network) as (host, greedy, modest):
        agent = await host.node.agent("reader")
        assert await seconds_for(260, greedy) >= 3
        assert await seconds_for(20, modest) < 0.5
        await greedy.say("Still here")


async def test_a_held_seat_is_not_lost_to_another_card_that_names_its_url(network):
    async def redeem(seed):
        card = cards.write("One", "member", JwsKey.from_seed("k", seed * 32), "", "")
        request = {"invitation": invitation, "card_url": "https://one.example/card", "card": card}
        return (await outside.post("/invitations/redeem", json=request)).status_code

    async with circle(network, 0) as (host,), outsider(host) as outside:
        invitation = await host.invite()
        assert [await redeem(seed) for seed in (b"a", b"b", b"a")] == [200, 400, 200]
