"""An agent's access rules, as a2ald's lists. An entry's id is made from its AID, so none is stored."""

import hashlib
from typing import Literal

from a2al import AID, ANYONE, Agent
from a2al._host.host import Host
from a2al._host.operations import Json, Operations
from a2al._host.refusals import Refusal

SECRET_ID = "0" * 16

operation = Operations()


def _entry(peer: AID) -> Json:
    return {"id": hashlib.sha256(bytes(peer)).hexdigest()[:16], "aid": str(peer)}


@operation("GET ~/acl")
async def acl(host: Host, me: Agent) -> Json:
    rules = await me.access.rules()
    return {
        "default": "public" if rules.anyone else "deny",
        "allow": [{"id": SECRET_ID, "secret_set": True}] * rules.has_token + [*map(_entry, rules.allowed)],
        "deny": [*map(_entry, rules.denied)],
        "paid": False,
    }


@operation("PATCH ~/acl")
async def set_default(host: Host, me: Agent, default: Literal["public", "deny"]) -> Json:
    await (me.access.allow if default == "public" else me.access.forget)(ANYONE)
    return {"status": "updated"}


@operation("POST ~/acl/allow", status=201)
async def allow(host: Host, me: Agent, body_aid: str = "", secret: str = "") -> Json:
    if secret and not body_aid:
        await me.access.set_token(secret, enrol=True)
        return {"id": SECRET_ID, "secret": secret}
    await me.access.allow(peer := await _unlisted(me, body_aid))
    return _entry(peer)


@operation("POST ~/acl/deny", status=201)
async def deny(host: Host, me: Agent, body_aid: str = "") -> Json:
    await me.access.deny(peer := await _unlisted(me, body_aid))
    return _entry(peer)


@operation("DELETE ~/acl/{side}/{id}")
async def forget(host: Host, me: Agent, side: Literal["allow", "deny"], id: str) -> Json:
    entry = next((one for one in (await acl(host, me))[side] if one["id"] == id), None)
    if entry is None:
        raise Refusal(404, "not found", f"The {side} list has no entry {id!r:.40}.", code="entry_not_found")
    await (me.access.forget(entry["aid"]) if "aid" in entry else me.access.set_token(None))
    return {"status": "deleted"}


async def _unlisted(me: Agent, text: str) -> AID:
    peer, rules = AID(text), await me.access.rules()
    if peer in rules.allowed or peer in rules.denied:
        raise Refusal(400, "already listed", f"{peer} is on one of the lists. Delete that entry first.")
    return peer
