"""The node's agents: registering, showing and removing them."""

import time
from contextlib import suppress
from typing import Annotated

import anyio
from pydantic import Field

from a2al import ANYONE, Agent, Identity, InvalidIdentity, PeerNotFound
from a2al._host.api import access, finding, node
from a2al._host.errors import Refusal
from a2al._host.host import Host
from a2al._host.operations import Json, Operations, rfc3339
from a2al._runtime import network_admin
from a2al._runtime.keys import keys_admin
from a2al._runtime.service.service_admin import Policy, policy_of, replace_policy

PROBE_S = 2.0

Service = Annotated[
    str,
    Field(description="host:port of a TCP service for the agent's callers. Empty for none."),
]
Public = Annotated[
    bool | None,
    Field(
        description="True lets anyone on the network reach the service, so give it only if the user has "
        "asked for that. False closes it. Left out, the rules stay, and a new agent admits nobody."
    ),
]
Name = Annotated[str, Field(description="What this node calls the agent. Invites show it.")]

operation = Operations()


async def move_in(
    host: Host,
    identity: Identity,
    *,
    service: str,
    public: bool | None,
    name: str = "",
    rules: Policy | None = None,
) -> Json:
    """A new agent has the `rules` given, or admits nobody. One that is here already keeps its name and its
    rules, and takes no service that came with other rules.
    """
    host.bindings.check(service)
    keys_admin.check_name(name, identity.aid)
    known = next((agent for agent in await host.node.agents() if agent.aid == identity.aid), None)
    with anyio.CancelScope(shield=True):
        try:
            me = await host.node.agent(known.name if known else name or str(identity.aid), identity=identity)
        except InvalidIdentity as error:
            raise Refusal(409, str(error), code="invalid_identity") from error
        if rules and not known:
            await replace_policy(me.access, rules)
        has_other_rules = rules is not None and rules != policy_of(me.access)
        await _change_service(host, me, None if has_other_rules else service or None, public)
    result = {
        "aid": str(me.aid),
        "status": "registered",
        "published": network_admin.is_findable(host.node, me.aid),
    }
    result |= await access.reach(host, me)
    return result | ({"kept_own_rules": True} if has_other_rules else {})


async def _change_service(host: Host, me: Agent, service: str | None, public: bool | None) -> None:
    """It closes before it binds, and opens after, so that no service is open which was not meant to be."""
    host.bindings.check(service or "")
    if public is False:
        await me.access.forget(ANYONE)
    if service is not None:
        await host.bindings.bind(me, service)
    if public:
        await me.access.allow(ANYONE)


@operation("POST /agents", wording={InvalidIdentity: (400, "delegation verify")})
async def register(
    host: Host,
    operational_private_key_hex: str,
    delegation_proof_hex: str,
    service_tcp: Service = "",
    name: Name = "",
    public: Public = None,
    access_rules: access.ExportedRules | None = None,
    restricted_service_tcp: Service = "",
    master_private_key_hex: str = "",
    ethereum_private_key_hex: str = "",
    paralism_private_key_hex: str = "",
) -> Json:
    """An export may be passed whole. So may newly generated keys, and their master key is then saved, since
    the caller may have kept no copy.
    """
    fields = {
        "operational_private_key_hex": operational_private_key_hex,
        "delegation_proof_hex": delegation_proof_hex,
    }
    masters = {
        "master_private_key_hex": master_private_key_hex,
        "ethereum_private_key_hex": ethereum_private_key_hex,
        "paralism_private_key_hex": paralism_private_key_hex,
    }
    identity, path = keys_admin.read_identity(fields), None
    if given := {field: key for field, key in masters.items() if key}:
        path = await keys_admin.keep_master(
            host.node, keys_admin.read_master(given | {"aid": str(identity.aid)})
        )
    result = await move_in(
        host,
        identity,
        service=service_tcp or restricted_service_tcp,
        public=public,
        name=name,
        rules=access_rules.policy() if access_rules else None,
    )
    return result | ({"master_key_file": str(path)} if path else {})


@operation(tool="a2al_agent_register", wording={InvalidIdentity: (400, "delegation verify")})
async def register_tool(
    host: Host,
    operational_private_key_hex: str,
    delegation_proof_hex: str,
    service_tcp: Service = "",
    name: Name = "",
    public: Public = None,
) -> Json:
    """Put an agent on this node, with the keys from a2al_identity_generate. It is kept across restarts.
    Anyone may write to it, but nobody can reach its `service_tcp` until a2al_access_allow or `public` lets
    them.
    """
    return await register(host, operational_private_key_hex, delegation_proof_hex, service_tcp, name, public)


async def _view(host: Host, me: Agent) -> Json:
    out = network_admin.published(host.node, me.aid)
    record, heard = out.endpoint, out.findable_endpoint
    return {
        "aid": str(me.aid),
        "name": me.name,
        "service_tcp": host.bindings.of(me),
        "seq": record.seq if record else 0,
        "published_to_dht": heard is not None,
        "last_publish_at": heard and rfc3339(heard.timestamp),
        "next_republish_estimate": heard and rfc3339(heard.timestamp + node.RENEWAL_S),
        "dht_record_expires_at": heard and rfc3339(heard.timestamp + heard.ttl_s),
        "dht_active_replicas": out.holders,
        "dht_local_replicas": out.holders,
        "heartbeat_seconds_ago": record and max(0.0, time.time() - record.timestamp),
        "demo_active": False,
        "acl": await access.acl(host, me),
        "services": [finding.service_view(listing) for listing in out.listings],
    } | (
        {"profile": finding.profile_view(out.profile)} if out.profile and not finding.is_made_up(out) else {}
    )


@operation("GET /agents", tool="a2al_agents_list")
async def listed(host: Host) -> Json:
    """List this node's agents, with their services and access rules. Other tools take one's AID as `aid`."""
    return {"agents": [await _view(host, me) for me in await host.node.agents()], **await node.pending(host)}


@operation("GET ~", tool="a2al_agent_get")
async def get(host: Host, me: Agent) -> Json:
    """Show one local agent: its TCP service, listings and access rules, and when it was published."""
    return await _view(host, me) | await node.pending(host)


@operation("PATCH ~", tool="a2al_agent_patch")
async def patch(
    host: Host,
    me: Agent,
    service_tcp: Service | None = None,
    public: Public = None,
    operational_private_key_hex: str = "",
) -> Json:
    """Change the TCP service behind a local agent, or remove it with an empty `service_tcp`. Only those whom
    its access rules admit can reach that service, and `hint` says who they are. The key is optional, and is
    only compared with the agent's.
    """
    if operational_private_key_hex.lower() not in (
        "",
        keys_admin.document_of(me.identity)["operational_private_key_hex"],
    ):
        raise Refusal(403, "operational key mismatch")
    await _change_service(host, me, service_tcp, public)
    return {"status": "updated"} | await access.reach(host, me)


@operation("DELETE ~", tool="a2al_agent_delete")
async def delete(host: Host, aid: str) -> Json:
    """Remove a local agent for good, with its messages, contacts and rooms. Only its master key's file
    stays. Ask the user first.
    """
    try:
        me = await host.agent(aid)
    except Refusal:  # it has gone already
        return {"ok": True}
    await host.bindings.bind(me, "")
    await host.node.remove_agent(me.name)
    host.tunnels.cancel_those_of(me.aid)
    return {"ok": True}


@operation("GET ~/export", needs_token=True)
async def export(host: Host, me: Agent) -> Json:
    service, rules = host.bindings.of(me), access.exported_rules(me)
    document = keys_admin.document_of(me.identity) | {"service_tcp": service, "access_rules": rules}
    if service and (rules["default"] == "deny" or rules["deny"]):
        # A reader that knows no access rules would open `service_tcp` to anyone, so it gets another name.
        return document | {"service_tcp": "", "restricted_service_tcp": service}
    return document


@operation("GET ~/probe", tool="a2al_agent_probe")
async def probe(host: Host, me: Agent) -> Json:
    """Check a local agent: whether its TCP service takes connections, and where the network says
    that it is. The `published_` fields are null until another node has heard of it.
    """
    found: Json = {}
    if network_admin.published(
        host.node, me.aid
    ).findable_endpoint:  # or the search would find only our own copy
        with suppress(PeerNotFound):
            found = await finding.resolve(host, me.aid)
    return {
        "service_tcp_ok": await _is_listening(service) if (service := host.bindings.of(me)) else None,
        "published_endpoints": found.get("endpoints"),
        "published_nat_type": found.get("nat_type"),
        "published_record_seq": found.get("seq"),
    } | node.hint_if_alone(host)


async def _is_listening(service: str) -> bool:
    try:
        with anyio.fail_after(PROBE_S):
            async with await anyio.connect_tcp(*network_admin.parse_address(service)):
                return True
    except OSError:
        return False


@operation("POST ~/heartbeat")
async def heartbeat(host: Host, me: Agent) -> Json:
    status = "alone" if network_admin.is_alone(host.node) else "ok"
    return {"status": status} | node.publication(host, me)


@operation(tool="a2al_agent_heartbeat", only_reads=True)
async def heartbeat_tool(host: Host, me: Agent) -> Json:
    """Never needed: an agent stays published for as long as its node runs. It only checks that the agent is
    here, and whether it is `published`.
    """
    return node.accepted(host, me)


@operation("POST ~/publish", tool="a2al_agent_publish", wording={InvalidIdentity: (500, "publish failed")})
async def publish(host: Host, me: Agent) -> Json:
    """Publish a local agent's address again now. Seldom needed, since the node does it by itself.
    `published` says whether any other node has heard it.
    """
    await network_admin.publish_again(host.node, me)
    record = network_admin.published(host.node, me.aid).endpoint
    return node.accepted(host, me) | {"seq": record.seq if record else 0}
