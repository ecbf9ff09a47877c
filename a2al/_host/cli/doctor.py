"""Explaining, from the host's status, who can reach this node and whom it can reach."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Literal, NamedTuple

import click

from a2al._host import audience
from a2al._host.cli import output
from a2al._host.cli.agents import how_to_change_access
from a2al._host.cli.client import Json, connect, in_flags
from a2al._host.cli.flags import Command

_TURN = "Restart the host with a TURN server, as A2AL_TURN=turn:NAME:PASSWORD@HOST"
_OPEN_A_PORT = "use --port-mapping, or forward a UDP port and give it as --announce"
_NATS = {
    "none": "There is none: peers see this machine's own address.",
    "full-cone": "Open: peers can call straight in.",
    "restricted": "Restricted: callers are introduced by a hub. Those behind symmetric NAT need TURN.",
    "symmetric": "Symmetric: there is no direct path to peers behind most other NATs.",
    "udp-blocked": "UDP is blocked, here or at the seed.",
}


class Finding(NamedTuple):
    """A warning limits whom the node reaches, or is a peer's trouble. A problem is for its owner to mend."""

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


def examine(status: Json, agents: Sequence[Json], closed: Sequence[str]) -> list[Finding]:
    """`closed` has the AIDs of the agents whose TCP services take no connections."""
    unreached = [
        Finding("warning", "peer", f"{one['peer']} was not reached at {one['at']}.", in_flags(one["reason"]))
        for one in status["unreached"]
    ]
    network = [_seeds(status), *_clock(status), _nat(status), *_hubs(status)]
    if not (status["dht_peers"] or status["hubs"]):  # what peers once said of it is no longer good news
        network = [one for one in network if one.level != "ok"]
    return [*network, *_agents(status, agents, closed), *unreached]


def clock_fault(status: Json) -> str | None:
    """How wrong the host's clock is, if its peers say that it is."""
    if (offset_s := status.get("clock_offset_s")) is None:
        return None
    return f"{timedelta(seconds=round(abs(offset_s)))} {'slow' if offset_s > 0 else 'fast'}, by its peers"


def _clock(status: Json) -> Iterator[Finding]:
    if fault := clock_fault(status):
        yield Finding("problem", "clock", f"This machine's clock is {fault}.", "Set it, or turn on NTP.")


def _seeds(status: Json) -> Finding:
    seeds, peers = ", ".join(status["seeds"]), output.counted(status["dht_peers"], "peer")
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


def _nat(status: Json) -> Finding:
    if (kind := status["nat"]) not in _NATS:
        return Finding("warning", "NAT", "Not known until a peer says where it sees this node.")
    if status["relay"]:
        return Finding("ok", "NAT", f"{_NATS[kind]} The TURN relay at {status['relay']} makes up for it.")
    if kind == "symmetric":
        return Finding("warning", "NAT", _NATS[kind], f"{_TURN}; or {_OPEN_A_PORT}.")
    if kind == "udp-blocked":
        advice = f"Check that the seed's UDP port is open. {_TURN}?transport=tcp if it is."
        return Finding("problem", "NAT", _NATS[kind], advice)
    return Finding("ok", "NAT", _NATS[kind])


def _hubs(status: Json) -> Iterator[Finding]:
    if status["hubs"]:
        yield Finding("ok", "hubs", f"Registered at {', '.join(status['hubs'])}.")
    elif status["nat"] in ("none", "full-cone"):
        yield Finding("ok", "hubs", f"None is needed. Callers dial {', '.join(status['endpoints'])}.")
    elif status["nat"] in _NATS:
        advice = f"Open a seed's port for TCP too (the host's log has each hub's reason); or {_OPEN_A_PORT}."
        yield Finding("problem", "hubs", "Behind NAT with no hub, so nobody can call in.", advice)


def _agents(status: Json, agents: Sequence[Json], closed: Sequence[str]) -> Iterator[Finding]:
    if not agents:
        yield Finding("warning", "agents", "There are none.", "Make one with `a2al register`.")
    for one in agents:
        name, holders = one["name"], one["dht_active_replicas"]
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
            yield _access(one)


def _access(agent: Json) -> Finding:
    fact = audience.who_can_reach(f"the service of {agent['name']}", agent["acl"])
    if audience.is_open(agent["acl"]) or agent["acl"]["allow"]:
        return Finding("ok", "access", fact)
    return Finding("warning", "access", fact, how_to_change_access(agent))
