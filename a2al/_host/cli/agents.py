"""Listing, changing and removing the node's agents, and putting a TCP service behind one."""

import sys
from collections.abc import Sequence

import anyio
import click

from a2al._host.cli import output
from a2al._host.cli.client import Client, Json, connect
from a2al._host.cli.flags import Group, aid_option
from a2al._host.underside import network

PROBE_S = 2.0
_WAITING = {"mailbox": "note", "chat_invites": "request", "chat_unread": "chat message"}


@click.group(
    cls=Group, invoke_without_command=True, short_help="List and manage agents and their access rules."
)
@click.pass_context
def agents(context: click.Context) -> None:
    """Manage this node's agents, or with no command list them. AGENT is a name or an AID."""
    if not context.invoked_subcommand:
        result = connect().get("/agents")
        found = result["agents"] or []
        if output.is_for_people(result, [one["aid"] for one in found]):
            tabulate(found, result.get("pending", {}))


def tabulate(found: Sequence[Json], pending: Json) -> None:
    rows = [
        (
            _name(one),
            one["aid"],
            one["service_tcp"],
            _access(one),
            [output.counted(n, _WAITING.get(kind, kind)) for kind, n in pending.get(one["aid"], {}).items()],
            _listed(one),
        )
        for one in found
    ]
    headings = ["NAME", "AID", "SERVICE", "ACCESS", "WAITING", "LISTED AS"]
    output.table(headings, rows, empty="There are no agents. Make one with `a2al register`.")


def _name(agent: Json) -> str:
    return "" if agent.get("name") == agent["aid"] else str(agent.get("name", ""))


def _access(agent: Json) -> str:
    return str((agent["acl"] or {}).get("default") or "public")


def _listed(agent: Json) -> list[str]:
    return [one["topic"] for one in agent["services"] or ()]


def mention_if_open(api: Client, aid: str) -> None:
    agent = api.get(f"/agents/{aid}")
    if agent["service_tcp"] and _access(agent) == "public":
        output.hint(f"Anyone may use {agent['service_tcp']}, until `a2al agents acl-default {aid} deny`.")


@agents.command()
@click.argument("agent")
def get(agent: str) -> None:
    """Show one agent."""
    api = connect()
    one = api.get(f"/agents/{api.agent(agent)}")
    if output.is_for_people(one, [one["aid"]]):
        output.fields(
            {
                "AID": one["aid"],
                "Name": _name(one),
                "Service": one["service_tcp"],
                "Access": _access(one),
                "Listed as": _listed(one),
                "Profile": one.get("profile"),
                "Published": one["last_publish_at"] or "not yet",
                "Held by": output.counted(one["dht_active_replicas"], "other node"),
            }
        )


@agents.command("del")
@click.argument("agent")
@click.option("-y", "--yes", is_flag=True, help="Do not ask, even on a terminal.")
def delete(agent: str, yes: bool) -> None:
    """Remove an agent with its messages, contacts and rooms. Its master key's file stays."""
    aid = (api := connect()).agent(agent)
    if not yes and sys.stdin.isatty():
        click.confirm(f"Remove {aid} for good, with its messages, contacts and rooms?", abort=True, err=True)
    output.done(api.call("DELETE", f"/agents/{aid}"), f"Removed {aid}.")


@agents.command()
@click.argument("agent")
def publish(agent: str) -> None:
    """Publish an agent's address now. The host also does so by itself."""
    aid = (api := connect()).agent(agent)
    output.done(api.call("POST", f"/agents/{aid}/publish"), f"Published {aid}.")


@agents.command()
@click.argument("agent")
def heartbeat(agent: str) -> None:
    """Check that an agent is here. It stays published without this."""
    aid = (api := connect()).agent(agent)
    output.done(api.call("POST", f"/agents/{aid}/heartbeat"), f"{aid} is here.")


@agents.command()
@click.argument("agent")
@click.option("--service-tcp", metavar="HOST:PORT", required=True, help="Empty for none.")
def update(agent: str, service_tcp: str) -> None:
    """Change or remove the TCP service behind an agent."""
    aid = (api := connect()).agent(agent)
    result = api.call("PATCH", f"/agents/{aid}", service_tcp=service_tcp)
    output.done(result, f"{aid} serves {service_tcp or 'nothing'}.")
    mention_if_open(api, aid)


@click.group(cls=Group)
def inbound() -> None:
    """Let peers call a local TCP service."""


@inbound.command()
@click.option("--addr", metavar="HOST:PORT", required=True, help="A service that is running.")
@aid_option
def bind(addr: str, aid: str | None) -> None:
    """Put a TCP service behind an agent, for whoever its access rules admit."""
    api = connect()
    route = f"/agents/{(aid := api.agent(aid))}"
    closed = click.ClickException(f"Nothing listens at {addr}. Start the service first.")
    if api.is_own and not anyio.run(_is_listening, addr):
        raise closed
    before = api.get(route)["service_tcp"]
    api.call("PATCH", route, service_tcp=addr)
    if not api.is_own and not api.get(f"{route}/probe")["service_tcp_ok"]:  # only that machine can tell
        api.call("PATCH", route, service_tcp=before)
        raise closed
    url, share = f"{api.url}/aid/{aid}/", f"a2al get {aid} /"
    result = {"aid": aid, "service_tcp": api.get(route)["service_tcp"], "share": share}
    result |= {"inbound_url": url, "inbound_v1_url": f"{url}v1"}
    output.done(result, f"{aid} serves {result['service_tcp']}. Peers call it with `{share}`.", aid)
    mention_if_open(api, aid)


async def _is_listening(address: str) -> bool:
    try:
        host, port = network.parse_address(address.strip().removeprefix("http://").removesuffix("/"))
        with anyio.fail_after(PROBE_S):
            async with await anyio.connect_tcp(host or "127.0.0.1", port):
                return True
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--addr") from error
    except OSError:
        return False
