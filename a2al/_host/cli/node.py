"""These commands show the host's status and settings, back it up, and explain who can reach it."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Literal, NamedTuple

import anyio
import click

from a2al import DataDirInUse
from a2al._host import audience, process
from a2al._host.cli import agents, output, root
from a2al._host.cli.client import Json, connect, in_flags
from a2al._host.cli.flags import FOLDER, Command, Group, left_out
from a2al._host.cli.hosting import own_folder

_TURN = "Restart the host with a TURN server, as A2AL_TURN=turn:NAME:PASSWORD@HOST"
_OPEN_A_PORT = "use --port-mapping, or forward a UDP port and give it as --announce"
QUOTA_NEARLY_USED = 0.9
_MAILBOX_TROUBLES = {
    "absent": ("does not answer", "Check that it runs, has the same network key, and has its UDP port open."),
    "full": ("is full", "Raise its --mailbox-bytes."),
    "refusing": ("does not serve every agent of this node", "Add their AIDs to its --mailbox-for."),
}
_NATS = {
    "none": "There is none: peers see this machine's own address.",
    "full-cone": "Open: peers can call straight in.",
    "restricted": "Restricted: callers are introduced by a hub. Those behind symmetric NAT need TURN.",
    "symmetric": "Symmetric: there is no direct path to peers behind most other NATs.",
    "udp-blocked": "UDP is blocked, here or at the seed.",
}


@click.command(cls=Command)
def status() -> None:
    """Show the node, its network and its agents."""
    api = connect()
    node = api.get("/status")
    result = {"status": node, "agents": api.agents, "cli": root.VERSION}
    if not output.is_for_people(result, [node["node_aid"]]):
        return
    seeds = node.get("seeds", "")  # a2ald does not give them
    output.fields(
        {
            "Node": node["node_aid"],
            "Version": node["version"],
            "Up for": timedelta(seconds=node["uptime_seconds"]),
            "API": api.url,
            "Data folder": node["data_dir"],
            "Address": node.get("address"),
            "Seeds": "none" if seeds == [] else seeds,
            "Network": "private, for the nodes that have its key" if node.get("is_private") else None,
            "Peers": node["dht_peers"],
            "NAT": node.get("nat"),
            "Clock": clock_fault(node),
            "Mailboxes": ", ".join(f"{one['address']} ({one['state']})" for one in node.get("mailboxes", ()))
            or None,
            "Keeps for others": _describe_quota(node["mailbox_quota"]) if node.get("mailbox_quota") else None,
            "Tunnels": node["tunnel_active_count"] or None,
        }
    )
    output.say("")
    agents.tabulate(api.agents, node.get("pending", {}))
    for finding in _check_duplicates(node):
        output.say("")
        output.say(f"{finding.fact} {finding.advice}")
    if not node["dht_peers"]:
        output.hint("This node is alone. `a2al doctor` says why.")


@click.command(cls=Command, short_help="Copy the data folder, whether or not its host is running.")
@click.argument("folder", type=FOLDER)
def backup(folder: Path) -> None:
    """Copy the data folder to FOLDER, which is new or empty. The host may be running.

    The copy has the master keys, so keep it private. To restore it, run a host with it as --data-dir.
    """
    source = own_folder()
    target = folder.expanduser().absolute()
    if process.find(source):
        connect(only_own=True).send("POST", "/host/backup", json={"folder": str(target)}, timeout=None)
    else:
        _back_up_without_host(source, target)
    output.done({"folder": str(target)}, f"Copied {source} to {target}.", str(target))


def _back_up_without_host(source: Path, target: Path) -> None:
    from a2al._host.settings import HostSettings
    from a2al._runtime import node_admin

    settings = HostSettings.load(source)
    try:
        settings.check_backup_goes_to(target)
        anyio.run(node_admin.back_up_folder, source, target, settings.save_copy)
    except DataDirInUse as error:
        raise click.ClickException(
            f"A program that is not a host has {source} open. Close it, or have it call `node.backup`. "
            "If its node is shared, any script can join and do that."
        ) from error
    except ValueError as error:
        raise click.ClickException(str(error)) from error


@click.group(cls=Group, invoke_without_command=True)
@click.pass_context
def config(context: click.Context) -> None:
    """Show the host's settings."""
    if not context.invoked_subcommand:
        context.invoke(get)


@config.command()
@click.argument("key", required=False)
def get(key: str | None) -> None:
    """Show one setting, or all of them."""
    settings = connect().get("/config")
    if key is None:
        output.show(settings)
    elif key not in settings:
        raise click.ClickException(f"There is no setting {key!r}. `a2al config get --json` has them all.")
    elif output.is_for_people({key: settings[key]}):
        output.say(settings[key])


config.add_command(left_out("set", "Settings are flags of `a2al run`."))


class Finding(NamedTuple):
    """One line of the doctor's report.

    A warning limits whom the node reaches, or is a peer's trouble. A problem is for the node's owner to mend.
    """

    level: Literal["ok", "warning", "problem"]
    subject: str
    fact: str
    advice: str = ""


@click.command(cls=Command, short_help="Explain whether the node can be reached, and what to do.")
def doctor() -> None:
    """Explain whether this node and its agents can be reached, and what to do if not.

    It exits with 1 if it finds a problem. Warnings do not count.
    """
    api = connect()
    status = api.get("/status")
    if "nat" not in status:
        raise click.ClickException(f"{api.url} is not an a2al-node host, and does not say enough for this.")
    serving = [one["aid"] for one in api.agents if one["service_tcp"]]
    closed = [aid for aid in serving if not api.get(f"/agents/{aid}/probe")["service_tcp_ok"]]
    findings = examine(status, api.agents, closed)
    problems = [one for one in findings if one.level == "problem"]
    result = {"ok": not problems, "checks": [one._asdict() for one in findings]}
    if output.is_for_people(result, [f"{one.subject}: {one.fact}" for one in problems]):
        rows = [(one.level, one.subject, f"{one.fact} {one.advice}".strip()) for one in findings]
        output.table(["STATE", "CHECK", "FINDING"], rows, empty="")
    if problems:
        raise click.ClickException(f"Found {output.counted(len(problems), 'problem')}.")


def examine(status: Json, local_agents: Sequence[Json], closed: Sequence[str]) -> list[Finding]:
    """Return the doctor's findings. `closed` has the AIDs of agents whose services take no connections."""
    unreached = [
        Finding("warning", "peer", f"{one['peer']} was not reached at {one['at']}.", in_flags(one["reason"]))
        for one in status["unreached"]
    ]
    network = [_check_seeds(status), *_check_clock(status), _check_nat(status), *_check_hubs(status)]
    if not (status["dht_peers"] or status["hubs"]):  # what peers once said of it may no longer be true
        network = [one for one in network if one.level != "ok"]
    agents_findings = [*_check_agents(status, local_agents, closed), *_check_duplicates(status)]
    return [*network, *_check_mailboxes(status), *agents_findings, *unreached]


def clock_fault(status: Json) -> str | None:
    """Say how wrong the host's clock is, if its peers say that it is."""
    offset_s = status.get("clock_offset_s")
    if offset_s is None:
        return None
    direction = "slow" if offset_s > 0 else "fast"
    return f"{timedelta(seconds=round(abs(offset_s)))} {direction}, by its peers"


def _check_clock(status: Json) -> Iterator[Finding]:
    if fault := clock_fault(status):
        yield Finding("problem", "clock", f"This machine's clock is {fault}.", "Set it, or turn on NTP.")


def _describe_quota(quota: Json) -> str:
    used, limit, guests = (
        f"{quota[name] / 2**20:,.1f} MiB" for name in ("used_bytes", "limit_bytes", "guest_bytes")
    )
    return f"{used} of {limit}, of which {guests} is from guests"


def _check_mailboxes(status: Json) -> Iterator[Finding]:
    for one in status.get("mailboxes", ()):  # a2ald does not give them
        if one["state"] in _MAILBOX_TROUBLES:
            fact, advice = _MAILBOX_TROUBLES[one["state"]]
            yield Finding("problem", "mailbox", f"{one['address']} {fact}.", advice)
        elif one["state"] == "ok":
            yield Finding("ok", "mailbox", f"{one['address']} keeps this node's mail.")
    if quota := status.get("mailbox_quota"):
        fact = f"It keeps {_describe_quota(quota)}."
        if quota["refusals"]:
            fact += f" It has had no space {output.counted(quota['refusals'], 'time')} since it started."
        if quota["refusals"] or quota["used_bytes"] > QUOTA_NEARLY_USED * quota["limit_bytes"]:
            yield Finding("warning", "quota", fact, "Raise --mailbox-bytes.")
        else:
            yield Finding("ok", "quota", fact)


def _check_duplicates(status: Json) -> Iterator[Finding]:
    for one in status.get("duplicates", ()):  # a2ald does not give them
        fact = f"{one['agent']} is also live on another node, at {one['address'] or 'an unknown address'}."
        advice = "Each takes calls and messages meant for the other. Stop one, or give each its own agent."
        yield Finding("problem", "duplicate", fact, advice)


def _check_seeds(status: Json) -> Finding:
    seeds = ", ".join(status["seeds"])
    peers = output.counted(status["dht_peers"], "peer")
    if status["dht_peers"] and seeds and not status.get("has_reached_seed", True):
        advice = "Check the address, and that the seed runs and has the same network key, or none."
        return Finding("warning", "seeds", f"No seed answers: {seeds}. It has {peers} from before.", advice)
    if status["dht_peers"]:
        fact = f"Joined through {seeds}, with {peers}." if seeds else f"None, but it has {peers}."
        return Finding("ok", "seeds", fact)
    if seeds:
        advice = (
            "Check the address, that a node runs there, and that UDP is open both ways. A seed on a private "
            "network answers only a node that has its key."
        )
        return Finding("problem", "seeds", f"No seed answers: {seeds}.", advice)
    advice = (
        "Restart the host with `--bootstrap public`, or with another node's address; or start other nodes "
        f"with `--bootstrap {status['address']}`. Invites work without seeds."
    )
    return Finding("problem", "seeds", "There are no seeds, and no node has joined this one.", advice)


def _check_nat(status: Json) -> Finding:
    kind = status["nat"]
    if kind not in _NATS:
        return Finding("warning", "NAT", "Not known until a peer says where it sees this node.")
    if status["relay"]:
        return Finding("ok", "NAT", f"{_NATS[kind]} The TURN relay at {status['relay']} makes up for it.")
    if kind == "symmetric":
        return Finding("warning", "NAT", _NATS[kind], f"{_TURN}; or {_OPEN_A_PORT}.")
    if kind == "udp-blocked":
        advice = f"Check that the seed's UDP port is open. {_TURN}?transport=tcp if it is."
        return Finding("problem", "NAT", _NATS[kind], advice)
    return Finding("ok", "NAT", _NATS[kind])


def _check_hubs(status: Json) -> Iterator[Finding]:
    if status["hubs"]:
        yield Finding("ok", "hubs", f"Registered at {', '.join(status['hubs'])}.")
    elif status["nat"] in ("none", "full-cone"):
        yield Finding("ok", "hubs", f"None is needed. Callers dial {', '.join(status['endpoints'])}.")
    elif status["nat"] in _NATS:
        advice = f"Open a seed's port for TCP too (the host's log has each hub's reason); or {_OPEN_A_PORT}."
        yield Finding("problem", "hubs", "Behind NAT with no hub, so nobody can call in.", advice)


def _check_agents(status: Json, local_agents: Sequence[Json], closed: Sequence[str]) -> Iterator[Finding]:
    if not local_agents and not status.get("mailbox_quota"):
        yield Finding("warning", "agents", "There are none.", "Make one with `a2al register`.")
    for one in local_agents:
        name = one["name"]
        holders = one["dht_active_replicas"]
        if not one["seq"]:  # no record has been signed
            advice = f"`a2al agents publish {one['aid']}` tries now, and says if its proof has expired."
            yield Finding("problem", "agent", f"{name} is not published.", advice)
        elif holders:
            yield Finding("ok", "agent", f"{name} is published at {output.counted(holders, 'other node')}.")
        elif not status["dht_peers"]:
            yield Finding("warning", "agent", f"{name} is not published.", "It needs a peer.")
        else:
            advice = "Only public nodes hold records."
            yield Finding("warning", "agent", f"No other node holds the address of {name}.", advice)
        if one["aid"] in closed:
            fact = f"Nothing listens at {one['service_tcp']}, the service of {name}."
            yield Finding("problem", "service", fact, "Start it, or name another with `a2al inbound bind`.")
        if one["service_tcp"]:
            yield _check_access(one)


def _check_access(agent: Json) -> Finding:
    fact = audience.who_can_reach(f"the service of {agent['name']}", agent["acl"])
    if audience.is_open(agent["acl"]) or agent["acl"]["allow"]:
        return Finding("ok", "access", fact)
    return Finding("warning", "access", fact, agents.how_to_change_access(agent))
