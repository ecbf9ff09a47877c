"""These operations make identities, and register, show, change and remove the node's agents.

A route that makes an identity returns its master key. A tool saves that, so that no model sees it.
"""

import time
from contextlib import suppress
from typing import Annotated, Literal

import anyio
from pydantic import Field

from a2al import AID, ANYONE, Agent, Identity, InvalidIdentity, MasterKey, PeerNotFound
from a2al._host.api import access, directory, node
from a2al._host.api.operations import Count, Hex, Json, Operations, rfc3339
from a2al._host.errors import Refusal
from a2al._host.host import HostContext
from a2al._runtime import network_admin, node_admin
from a2al._runtime.keys import keys_admin
from a2al._runtime.service.service_admin import Policy, policy_of, replace_policy

IssuedAt = Annotated[Count, Field(description="Unix seconds; normally now.")]
ExpiresAt = Annotated[Count, Field(description="Unix seconds, or 0 for never.")]
Scope = Annotated[Literal[0, 1], Field(description="Leave it out: there is only one.")]

_KEEP_WARNING = "Keep {} safe and private. It has not been stored here, and whoever has it owns the AID."
_SAVED_WARNING = (
    "The master key is in master_key_file. Tell the user to back that up: whoever has it owns the AID."
)


PROBE_TIMEOUT_S = 2.0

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


def _new_keys(master: MasterKey) -> Json:
    """Return a new master key and an operational key, as a route gives them."""
    document = keys_admin.document_of(master)
    private_key_field = list(document)[-1]
    warning = _KEEP_WARNING.format(private_key_field)
    return document | keys_admin.document_of(master.delegate()) | {"warning": warning}


async def _new_keys_for_model(host: HostContext, master: MasterKey) -> Json:
    """Return a new operational key, and save the master key so that no model sees it.

    A node with no data folder has nowhere to save it, so there it is handed over.
    """
    path = await node_admin.save_master_key(host.node, master)
    if path is None:
        return _new_keys(master)
    return keys_admin.document_of(master.delegate()) | {
        "master_key_file": str(path),
        "warning": _SAVED_WARNING,
    }


@operation("POST /identity/generate")
async def generate(host: HostContext) -> Json:
    return _new_keys(MasterKey.generate())


@operation(tool="a2al_identity_generate")
async def generate_tool(host: HostContext) -> Json:
    """Make the keys of a new agent. Pass `operational_private_key_hex` and `delegation_proof_hex` to
    a2al_agent_register to bring it to life. Its master key, which no tool needs, is saved as
    `master_key_file`.
    """
    return await _new_keys_for_model(host, MasterKey.generate())


@operation("POST /agents/generate")
async def generate_wallet(host: HostContext, chain: str = "") -> Json:
    if chain not in ("", "ethereum", "paralism"):
        raise Refusal(400, "unsupported chain", "`chain` is ethereum or paralism.")
    return _new_keys(MasterKey.generate(kind="paralism" if chain == "paralism" else "ethereum"))


@operation(tool="a2al_agents_generate_ethereum")
async def generate_ethereum(host: HostContext) -> Json:
    """As a2al_identity_generate, but the AID is the address of a new Ethereum key."""
    return await _new_keys_for_model(host, MasterKey.generate(kind="ethereum"))


def _proof(field: str, master_hex: str, secret: bytes, issued_at: int, expires_at: int) -> Json:
    """Delegate to an operational key, from the wallet key that the caller gave as `field`."""
    master = keys_admin.read_master({field: master_hex})
    identity = keys_admin.delegated(master, secret, issued_at, expires_at)
    return keys_admin.document_of(identity) | {"warning": _KEEP_WARNING.format(field)}


@operation("POST /agents/ethereum/proof", tool="a2al_ethereum_proof")
async def ethereum_proof(
    host: HostContext,
    ethereum_private_key_hex: str,
    issued_at: IssuedAt,
    expires_at: ExpiresAt = 0,
    scope: Scope = 1,
    operational_private_key_hex: Hex = b"",
    operational_private_key_seed_hex: Hex = b"",
) -> Json:
    """Use an Ethereum private key to authorise an operational key, a new one unless given. The result goes to
    a2al_agent_register. For a key that stays in its wallet, use a2al_ethereum_delegation_message instead.
    """
    secret = operational_private_key_hex or operational_private_key_seed_hex
    return _proof("ethereum_private_key_hex", ethereum_private_key_hex, secret, issued_at, expires_at)


@operation("POST /agents/paralism/proof")
async def paralism_proof(
    host: HostContext,
    paralism_private_key_hex: str,
    issued_at: IssuedAt,
    expires_at: ExpiresAt = 0,
    scope: Scope = 1,
    operational_private_key_hex: Hex = b"",
    operational_private_key_seed_hex: Hex = b"",
) -> Json:
    secret = operational_private_key_hex or operational_private_key_seed_hex
    return _proof("paralism_private_key_hex", paralism_private_key_hex, secret, issued_at, expires_at)


@operation(
    "POST /agents/ethereum/delegation-message", tool="a2al_ethereum_delegation_message", only_reads=True
)
async def delegation_message(
    host: HostContext,
    agent: AID,
    issued_at: IssuedAt,
    expires_at: ExpiresAt = 0,
    scope: Scope = 1,
    operational_public_key_hex: Hex = b"",
    operational_private_key_seed_hex: Hex = b"",
) -> Json:
    """Give the text that the wallet `agent` must sign with personal_sign, to authorise an Ed25519 operational
    key. Give that key's public half or its 32-byte seed. Then call a2al_ethereum_register with the same
    values.
    """
    public = operational_public_key_hex or keys_admin.public_key(operational_private_key_seed_hex)
    if len(public) != 32:
        raise ValueError("`operational_public_key_hex` is 64 hex digits.")
    return {"message": keys_admin.wallet_message(agent, public, issued_at, expires_at)}


@operation("POST /agents/ethereum/register", tool="a2al_ethereum_register")
async def register_wallet(
    host: HostContext,
    agent: AID,
    eth_signature_hex: Hex,
    issued_at: IssuedAt,
    expires_at: ExpiresAt = 0,
    scope: Scope = 1,
    service_tcp: Service = "",
    public: Public = None,
    operational_private_key_hex: Hex = b"",
    operational_private_key_seed_hex: Hex = b"",
) -> Json:
    """Register the wallet `agent` on this node, given its signature of a2al_ethereum_delegation_message's
    text, the same times, and the operational private key or its seed. Nobody can reach its `service_tcp`
    until a2al_access_allow or `public` lets them.
    """
    secret = operational_private_key_hex or operational_private_key_seed_hex
    keys_admin.public_key(secret)  # refuses a malformed key, which would otherwise look like a bad signature
    try:
        identity = keys_admin.signed_by_wallet(agent, eth_signature_hex, secret, issued_at, expires_at)
    except InvalidIdentity as error:
        raise Refusal(400, "signature verify failed", str(error)) from error
    return await register_identity(host, identity, service=service_tcp, public=public)


async def register_identity(
    host: HostContext,
    identity: Identity,
    *,
    service: str,
    public: bool | None,
    name: str = "",
    rules: Policy | None = None,
) -> Json:
    """Put an agent on the node, with its service, and return the result of a registration.

    A new agent has the `rules` given, or admits nobody. One that is here already keeps its name and its
    rules, and takes no service that came with other rules.
    """
    host.bindings.check(service)
    keys_admin.check_name(name, identity.aid)
    known = next((agent for agent in await host.node.agents() if agent.aid == identity.aid), None)
    name = known.name if known else name or str(identity.aid)
    with anyio.CancelScope(shield=True):
        try:
            me = await host.node.agent(name, identity=identity)
        except InvalidIdentity as error:
            raise Refusal(409, str(error), code="invalid_identity") from error
        if rules and not known:
            await replace_policy(me.access, rules)
        has_other_rules = rules is not None and rules != policy_of(me.access)
        new_service = service if service and not has_other_rules else None
        await _change_service(host, me, new_service, public)
    result = {
        "aid": str(me.aid),
        "status": "registered",
        "published": network_admin.is_findable(host.node, me.aid),
    }
    result |= await access.reach(host, me)
    if has_other_rules:
        result["kept_own_rules"] = True
    return result


async def _change_service(host: HostContext, me: Agent, service: str | None, public: bool | None) -> None:
    """Change an agent's service and its default. None leaves either as it is.

    It closes before it binds, and opens after, so that no service is open which was not meant to be.
    """
    host.bindings.check(service or "")
    if public is False:
        await me.access.forget(ANYONE)
    if service is not None:
        await host.bindings.bind(me, service)
    if public:
        await me.access.allow(ANYONE)


@operation("POST /agents", errors={InvalidIdentity: (400, "delegation verify")})
async def register(
    host: HostContext,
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
    """Register an agent. An export may be passed whole, and so may newly generated keys.

    Their master key is then saved, since the caller may have kept no copy.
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
    identity = keys_admin.read_identity(fields)
    path = None
    if given := {field: key for field, key in masters.items() if key}:
        master = keys_admin.read_master(given | {"aid": str(identity.aid)})
        path = await node_admin.save_master_key(host.node, master)
    result = await register_identity(
        host,
        identity,
        service=service_tcp or restricted_service_tcp,
        public=public,
        name=name,
        rules=access_rules.policy() if access_rules else None,
    )
    if path:
        result["master_key_file"] = str(path)
    return result


@operation(tool="a2al_agent_register", errors={InvalidIdentity: (400, "delegation verify")})
async def register_tool(
    host: HostContext,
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


async def _view(host: HostContext, me: Agent) -> Json:
    published = network_admin.published(host.node, me.aid)
    record = published.endpoint
    findable = published.findable_endpoint
    view: Json = {
        "aid": str(me.aid),
        "name": me.name,
        "service_tcp": host.bindings.address_of(me),
        "seq": record.seq if record else 0,
        "published_to_dht": findable is not None,
        "last_publish_at": rfc3339(findable.timestamp) if findable else None,
        "next_republish_estimate": rfc3339(findable.timestamp + node.RENEWAL_S) if findable else None,
        "dht_record_expires_at": rfc3339(findable.timestamp + findable.ttl_s) if findable else None,
        "dht_active_replicas": published.holders,
        "dht_local_replicas": published.holders,
        "heartbeat_seconds_ago": max(0.0, time.time() - record.timestamp) if record else None,
        "demo_active": False,
        "acl": await access.acl(host, me),
        "services": [directory.service_view(listing) for listing in published.listings],
    }
    if published.profile and not directory.has_derived_profile(published):
        view["profile"] = directory.profile_view(published.profile)
    return view


@operation("GET /agents", tool="a2al_agents_list")
async def listed(host: HostContext) -> Json:
    """List this node's agents, with their services and access rules. Other tools take one's AID as `aid`."""
    return {"agents": [await _view(host, me) for me in await host.node.agents()], **await node.pending(host)}


@operation("GET ~", tool="a2al_agent_get")
async def get(host: HostContext, me: Agent) -> Json:
    """Show one local agent: its TCP service, listings and access rules, and when it was published."""
    return await _view(host, me) | await node.pending(host)


@operation("PATCH ~", tool="a2al_agent_patch")
async def patch(
    host: HostContext,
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
async def delete(host: HostContext, aid: str) -> Json:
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
async def export(host: HostContext, me: Agent) -> Json:
    """Give the agent's operational key, service and access rules, in the form that `register` takes."""
    service = host.bindings.address_of(me)
    rules = access.exported_rules(me)
    document = keys_admin.document_of(me.identity) | {"service_tcp": service, "access_rules": rules}
    if service and (rules["default"] == "deny" or rules["deny"]):
        # A reader that knows no access rules would open `service_tcp` to anyone, so it gets another name.
        return document | {"service_tcp": "", "restricted_service_tcp": service}
    return document


@operation("GET ~/probe", tool="a2al_agent_probe")
async def probe(host: HostContext, me: Agent) -> Json:
    """Check a local agent: whether its TCP service takes connections, and where the network says
    that it is. The `published_` fields are null until another node has heard of it.
    """
    found: Json = {}
    # Until another node has the record, a search would find only our own copy.
    if network_admin.published(host.node, me.aid).findable_endpoint:
        with suppress(PeerNotFound):
            found = await directory.resolve(host, me.aid)
    service = host.bindings.address_of(me)
    return {
        "service_tcp_ok": await _is_listening(service) if service else None,
        "published_endpoints": found.get("endpoints"),
        "published_nat_type": found.get("nat_type"),
        "published_record_seq": found.get("seq"),
    } | node.hint_if_alone(host)


async def _is_listening(service: str) -> bool:
    try:
        with anyio.fail_after(PROBE_TIMEOUT_S):
            async with await anyio.connect_tcp(*network_admin.parse_address(service)):
                return True
    except OSError:
        return False


@operation("POST ~/heartbeat")
async def heartbeat(host: HostContext, me: Agent) -> Json:
    status = "alone" if network_admin.is_alone(host.node) else "ok"
    return {"status": status} | node.publication(host, me)


@operation(tool="a2al_agent_heartbeat", only_reads=True)
async def heartbeat_tool(host: HostContext, me: Agent) -> Json:
    """Never needed: an agent stays published for as long as its node runs. It only checks that the agent is
    here, and whether it is `published`.
    """
    return node.accepted(host, me)


@operation("POST ~/publish", tool="a2al_agent_publish", errors={InvalidIdentity: (500, "publish failed")})
async def publish(host: HostContext, me: Agent) -> Json:
    """Publish a local agent's address again now. Seldom needed, since the node does it by itself.
    `published` says whether any other node has heard it.
    """
    await network_admin.publish_again(host.node, me)
    record = network_admin.published(host.node, me.aid).endpoint
    return node.accepted(host, me) | {"seq": record.seq if record else 0}
