"""These operations report the node's status and configuration, and back it up.

The helpers at the top give the fields that many other results share.
"""

import os
from pathlib import Path

import anyio
from attrs import asdict

from a2al import Agent, __version__
from a2al._host.api.operations import Json, Operations, rfc3339
from a2al._host.errors import Refusal
from a2al._host.host import HostContext
from a2al._runtime import network_admin, node_admin

TTL_S = 3600
RENEWAL_S = 1800
# These are fields of a2ald's that mean nothing here. They are given so that the answers keep its shape.
_NO_UPDATES = {
    "update_state": "none",
    "update_available": False,
    "latest_version": "",
    "last_update_check": None,
    "persistent_service": False,
}
_UNUSED_SETTINGS = {
    **dict.fromkeys(["quic_listen_addr", "signal_listen_addr", "ice_signal_url", "fallback_host"], ""),
    **dict.fromkeys(["ice_signal_urls", "ice_stun_urls", "ice_turn_urls", "ice_publish_turns"], ()),
    "turn_servers": (),
    "min_observed_peers": 1,
    "log_format": "text",
    "auto_publish": True,
    "open_browser": False,
    "learned_path_first": True,
    "update": {"auto": False},
    "wake": {"acp_cap": 0},
}

operation = Operations()


async def pending(host: HostContext) -> Json:
    """Return a result's `pending`, which counts what waits for each local agent, or nothing if none does."""
    counts = await node_admin.pending(host.node)
    return {"pending": counts} if counts else {}


def publication(host: HostContext, me: Agent) -> Json:
    """Return a result's `published`, which is whether other nodes have the agent's records.

    If they do not, a `hint` says why.
    """
    if network_admin.is_findable(host.node, me.aid):
        return {"published": True}
    if network_admin.published(host.node, me.aid).endpoint is None:
        return {"published": False, "hint": "Not published: the agent's key cannot sign. Rotate it."}
    if network_admin.is_alone(host.node):
        why = "this node has no peers, so nobody has heard it"
        remedy = f" {_seeds_hint(network_admin.seeds(host.node), peers=0)}"
    else:
        why = "no other node has taken it yet"
        remedy = ""
    return {"published": False, "hint": f"Not published: {why}. The node goes on trying by itself.{remedy}"}


def accepted(host: HostContext, me: Agent) -> Json:
    """Return the result of a change to what an agent publishes. The change is kept even if not `ok`."""
    return {"ok": not network_admin.is_alone(host.node)} | publication(host, me)


def hint_if_alone(host: HostContext) -> Json:
    """Return a `hint` for the result of a search, if the node has no peers and so searched only itself."""
    if not network_admin.is_alone(host.node):
        return {}
    remedy = _seeds_hint(network_admin.seeds(host.node), peers=0)
    return {"hint": f"This node has no peers, so nobody else was asked. {remedy}"}


@operation("GET /health")
async def health(host: HostContext) -> Json:
    return {"status": "ok"}


@operation("GET /status", tool="a2al_status")
async def status(host: HostContext) -> Json:
    """Report on this node. Call it first when peers cannot be found: `dht_peers` is 0 if the node is alone,
    `hint` then says why, and `unreached` gives the reason for each peer that was not reached. `pending`, here
    and in any other result, counts what waits for each local agent.
    """
    node = await host.node.status()
    meters = [tunnel.meter for tunnel in host.tunnels.listed()]
    published = network_admin.published(host.node, node.aid)
    record = published.endpoint
    findable = published.findable_endpoint
    seeds = network_admin.seeds(host.node)
    return {
        "node_aid": str(node.aid),
        "version": __version__,
        "commit": "",
        "data_dir": str(network_admin.folder(host.node) or ""),
        "files_root": str(host.files or ""),
        "files_root_ready": host.files is not None,
        "uptime_seconds": int(anyio.current_time() - host.began_at),
        "dht_peers": node.peers,
        "network_ready": node.peers > 0,
        "auto_publish": True,
        "node_published": findable is not None,
        "node_seq": record.seq if record else 0,
        "node_last_publish_at": rfc3339(findable.timestamp) if findable else None,
        "node_next_republish_estimate": rfc3339(findable.timestamp + RENEWAL_S) if findable else None,
        "endpoint_ttl_s": TTL_S,
        "republish_interval_s": RENEWAL_S,
        "tunnel_active_count": len(meters),
        "tunnel_bytes_up_total": sum(meter.sent for meter in meters),
        "tunnel_bytes_down_total": sum(meter.received for meter in meters),
        **_NO_UPDATES,
        "address": host.node.address,
        "seeds": seeds,
        "has_reached_seed": network_admin.has_reached_seed(host.node),
        "is_private": network_admin.is_private(host.node),
        "hint": _seeds_hint(seeds, node.peers),
        "endpoints": node.endpoints,
        "nat": node.nat,
        "hubs": node.hubs,
        "relay": node.relay,
        "clock_offset_s": node.clock_offset_s,
        "unreached": [
            {"peer": str(one.peer), "reason": one.reason, "at": rfc3339(one.at)}
            for one in node.unreached[:10]
        ],
        "duplicates": [
            {"agent": str(one.agent), "address": one.address, "seen_at": rfc3339(one.seen_at)}
            for one in node.duplicates
        ],
        "mailboxes": [asdict(one) for one in node.mailboxes],
        "mailbox_quota": asdict(node.mailbox_quota) if node.mailbox_quota else None,
        **await pending(host),
    }


@operation("GET /host/connections")
async def connections(host: HostContext) -> Json:
    return {
        "connections": [
            {
                "local_aid": str(one.agent),
                "remote_aid": str(one.peer),
                "address": one.address,
                "path": one.path,
                "dialled": one.dialled,
                "round_trip_ms": round(one.round_trip_s * 1000, 1),
            }
            for one in (await host.node.status()).connections
        ]
    }


@operation("POST /host/backup", needs_token=True, only_local=True)
async def backup(host: HostContext, folder: str) -> Json:
    """Copy the data folder. This is not a tool, since it writes the keys wherever it is told to."""
    if not os.path.isabs(folder):
        raise Refusal(400, "invalid folder", "`folder` is an absolute path.", code="bad_argument")
    target = Path(folder)
    host.settings.check_backup_goes_to(target)
    await node_admin.back_up_node(host.node, target, host.settings.save_copy)
    return {"folder": folder}


@operation("POST /host/require-token", needs_token=True, only_local=True)
async def require_token(host: HostContext) -> Json:
    """Want the token from every caller, for `a2al mcp --require-token`. Only a restart undoes it."""
    host.settings.require_token = True
    host.config["require_token"] = True
    await host.bindings.save_settings()
    return {"require_token": True}


@operation("GET /config")
async def config(host: HostContext) -> Json:
    folder = network_admin.folder(host.node)
    return _UNUSED_SETTINGS | {
        "bootstrap": network_admin.seeds(host.node),
        "api_token": "***",
        "key_dir": str(folder / "master-keys") if folder else "",
        "files_root": str(host.files or ""),
        **host.config,
    }


def _seeds_hint(seeds: list[str], peers: int) -> str:
    if not seeds:
        return (
            "This node has no seeds, so it is the first of a network of your own. It reaches only nodes that "
            "join it, and contacts made by invite. To join the public network, use `--bootstrap public`."
        )
    if peers:
        return ""
    return (
        "No seed answers. Check that one is running, that UDP is not blocked, and that both have the same "
        "network key, or none."
    )
