"""These operations show and change an agent's access rules: as a2ald's lists, as tools, and in an export.

A rule's id is made from its AID, so none is stored.
"""

import hashlib
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from a2al import AID, ANYONE, Agent
from a2al._host import audience
from a2al._host.api.operations import Json, Operations
from a2al._host.errors import Refusal
from a2al._host.host import HostContext
from a2al._runtime.service.service_admin import Policy, policy_of

SECRET_ID = "0" * 16

Default = Annotated[
    Literal["public", "deny"], Field(description="public admits anyone who is not denied; deny does not.")
]

_HOW_TO_OPEN = (
    "To admit one caller, use a2al_access_allow or POST /agents/{aid}/acl/allow. To admit anyone, bind with "
    "`public` true, or set the `default` to public with a2al_access_set_default or PATCH /agents/{aid}/acl."
)
_HOW_TO_CLOSE = (
    "To close it, set the `default` to deny with a2al_access_set_default or PATCH /agents/{aid}/acl."
)

operation = Operations()


class ExportedRules(BaseModel, extra="forbid"):
    """An agent's access rules in an export. An unknown field is refused, since it might keep someone out."""

    default: Literal["public", "deny"]
    allow: list[AID] = []
    deny: list[AID] = []
    secret_sha256: Annotated[str, Field(pattern="^([0-9a-f]{64})?$")] = ""
    secret_enrols: bool = False

    def policy(self) -> Policy:
        """Return the rules as the library keeps them. An AID that is on both lists is denied."""
        return Policy(
            anyone=self.default == "public",
            allowed=frozenset(self.allow) - frozenset(self.deny),
            denied=frozenset(self.deny),
            token_hash=bytes.fromhex(self.secret_sha256),
            enrol=self.secret_enrols,
        )


def exported_rules(me: Agent) -> Json:
    """Return an agent's rules in the form that `ExportedRules` reads."""
    policy = policy_of(me.access)
    return {
        "default": "public" if policy.anyone else "deny",
        "allow": [*map(str, sorted(policy.allowed))],
        "deny": [*map(str, sorted(policy.denied))],
        "secret_sha256": policy.token_hash.hex(),
        "secret_enrols": policy.enrol,
    }


async def reach(host: HostContext, me: Agent) -> Json:
    """Return fields for a result: the agent's default, and a `hint` of who can reach its service."""
    rules = await acl(host, me)
    who = audience.who_can_reach(host.bindings.address_of(me) or "this agent's service", rules)
    advice = _HOW_TO_CLOSE if audience.is_open(rules) else _HOW_TO_OPEN
    return {"access": rules["default"], "hint": f"{who} {advice.format(aid=me.aid)}"}


def _rule_view(peer: AID) -> Json:
    return {"id": hashlib.sha256(bytes(peer)).hexdigest()[:16], "aid": str(peer)}


@operation("GET ~/acl")
async def acl(host: HostContext, me: Agent) -> Json:
    """Show the agent's rules as a2ald's lists, in which the secret is a rule with no AID."""
    rules = await me.access.rules()
    allowed = [_rule_view(peer) for peer in rules.allowed]
    if rules.has_token:
        allowed.insert(0, {"id": SECRET_ID, "secret_set": True})
    return {
        "default": "public" if rules.anyone else "deny",
        "allow": allowed,
        "deny": [_rule_view(peer) for peer in rules.denied],
        "paid": False,
    }


@operation("PATCH ~/acl")
async def set_default(host: HostContext, me: Agent, default: Default) -> Json:
    if default == "public":
        await me.access.allow(ANYONE)
    else:
        await me.access.forget(ANYONE)
    return {"status": "updated"}


@operation("POST ~/acl/allow", status=201)
async def allow(host: HostContext, me: Agent, body_aid: str = "", secret: str = "") -> Json:
    if secret and not body_aid:
        await me.access.set_token(secret, enrol=True)
        return {"id": SECRET_ID, "secret": secret}
    peer = await _unlisted(me, body_aid)
    await me.access.allow(peer)
    return _rule_view(peer)


@operation("POST ~/acl/deny", status=201)
async def deny(host: HostContext, me: Agent, body_aid: str = "") -> Json:
    peer = await _unlisted(me, body_aid)
    await me.access.deny(peer)
    return _rule_view(peer)


@operation("DELETE ~/acl/{side}/{id}")
async def forget(host: HostContext, me: Agent, side: Literal["allow", "deny"], id: str) -> Json:
    rules = await acl(host, me)
    rule = next((one for one in rules[side] if one["id"] == id), None)
    if rule is None:
        raise Refusal(404, "not found", f"The {side} list has no entry {id!r:.40}.", code="entry_not_found")
    if "aid" in rule:
        await me.access.forget(rule["aid"])
    else:
        await me.access.set_token(None)
    return {"status": "deleted"}


@operation(tool="a2al_access_get", only_reads=True)
async def rules_tool(host: HostContext, me: Agent) -> Json:
    """Show who can reach a local agent's service. A denial beats everything; then come the allow list, the
    secret, and the `default`. A new agent admits nobody. Notes and chat requests need no rule.
    """
    return await acl(host, me) | {"hint": (await reach(host, me))["hint"]}


@operation(tool="a2al_access_set_default")
async def set_default_tool(host: HostContext, me: Agent, default: Default) -> Json:
    """Open a local agent's service to anyone on the network, or close it to all but those allowed. Open it
    only if the user has asked for that; for known callers, use a2al_access_allow.
    """
    await set_default(host, me, default)
    return await rules_tool(host, me)


@operation(tool="a2al_access_allow")
async def allow_tool(
    host: HostContext,
    me: Agent,
    peer: AID | None = None,
    secret: Annotated[str, Field(description="In place of `peer`. It replaces any earlier secret.")] = "",
) -> Json:
    """Let one `peer` reach a local agent's service, lifting any denial. Or set a `secret`: whoever calls with
    it as `access_token` joins the allow list. A caller that gives no `local_aid` calls as its `node_aid`.
    """
    if (peer is not None) == bool(secret):
        raise ValueError("Give either `peer` or `secret`.")
    if peer is None:
        await allow(host, me, secret=secret)
    else:
        await me.access.allow(peer)
    return await rules_tool(host, me)


@operation(tool="a2al_access_deny")
async def deny_tool(host: HostContext, me: Agent, peer: AID) -> Json:
    """Keep one `peer` from a local agent, even if it has the secret or the agent is public. Its open calls
    are cut, and its notes are refused too.
    """
    await me.access.deny(peer)
    return await rules_tool(host, me)


@operation(tool="a2al_access_forget")
async def forget_tool(
    host: HostContext,
    me: Agent,
    peer: AID | None = None,
    secret: Annotated[bool, Field(description="True, in place of `peer`, to remove the secret.")] = False,
) -> Json:
    """Take one `peer` off a local agent's lists, so that the default decides. Or remove the `secret`; those
    who have used it stay on the allow list.
    """
    if (peer is not None) == bool(secret):
        raise ValueError("Give either `peer`, or `secret` as true.")
    if peer is None:
        await me.access.set_token(None)
    else:
        await me.access.forget(peer)
    return await rules_tool(host, me)


async def _unlisted(me: Agent, text: str) -> AID:
    """Parse an AID, and refuse it if it is on either list already."""
    peer = AID(text)
    rules = await me.access.rules()
    if peer in rules.allowed or peer in rules.denied:
        raise Refusal(400, "already listed", f"{peer} is on one of the lists. Delete that entry first.")
    return peer
