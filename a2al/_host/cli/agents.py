"""Listing, changing and removing the node's agents, and putting a TCP service behind one."""

import sys
from collections.abc import Sequence

import anyio
import click

from a2al._host import audience
from a2al._host.cli import output
from a2al._host.cli.client import Client, Json, connect
from a2al._host.cli.flags import F, Group, aid_option, flags
from a2al._runtime import network_admin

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


def public_option(function: F) -> F:
    return click.option("--public", is_flag=True, help="Let anyone on the network reach its service.")(
        function
    )


def open_if_public(api: Client, aid: str, *, public: bool) -> Json:
    """The last step of a command that has `--public`. Return the agent as it then is."""
    if public:
        api.call("PATCH", f"/agents/{aid}/acl", default="public")
    return api.get(f"/agents/{aid}")


def reach(agent: Json) -> Json:
    """For a result: the agent's default, and a `hint` of who can reach its service and how to change that."""
    who = audience.who_can_reach(agent["service_tcp"] or "this agent's service", agent["acl"] or {})
    return {"access": _access(agent), "hint": f"{who} {how_to_change_access(agent)}"}


def how_to_change_access(agent: Json) -> str:
    aid = agent["aid"]
    if _access(agent) == "public":
        return f"Close it with `a2al agents acl-default {aid} deny`."
    return (
        f"Admit one caller with `a2al agents acl-allow {aid} CALLER`, or anyone with "
        f"`a2al agents acl-default {aid} public`."
    )


def mention_reach(agent: Json) -> None:
    if agent["service_tcp"]:
        output.hint(reach(agent)["hint"])


def report_change(result: Json, sentence: str, *, unheard: str) -> None:
    """Say how a change to what an agent publishes went. `unheard` is for one that no other node has."""
    output.done(result, unheard if result.get("published") is False else sentence)
    mention_hint(result)


def mention_hint(result: Json) -> None:
    """Even `--quiet` does not hide that nobody was reached."""
    if result.get("hint") and not flags().json:
        output.warn(result["hint"])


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
    result = api.call("POST", f"/agents/{aid}/publish")
    report_change(result, f"Published {aid}.", unheard=f"No other node has the address of {aid} yet.")


@agents.command()
@click.argument("agent")
def heartbeat(agent: str) -> None:
    """Check that an agent is here. It stays published without this."""
    aid = (api := connect()).agent(agent)
    output.done(result := api.call("POST", f"/agents/{aid}/heartbeat"), f"{aid} is here.")
    mention_hint(result)


@agents.command()
@click.argument("agent")
@click.option("--service-tcp", metavar="HOST:PORT", required=True, help="Empty for none.")
@public_option
def update(agent: str, service_tcp: str, public: bool) -> None:
    """Change or remove the TCP service behind an agent. Its access rules stay."""
    aid = (api := connect()).agent(agent)
    result = api.call("PATCH", f"/agents/{aid}", service_tcp=service_tcp)
    now = open_if_public(api, aid, public=public)
    output.done(result | reach(now), f"{aid} serves {service_tcp or 'nothing'}.")
    mention_reach(now)


@click.group(cls=Group)
def inbound() -> None:
    """Let peers call a local TCP service."""


@inbound.command()
@click.option("--addr", metavar="HOST:PORT", required=True, help="A service that is running.")
@aid_option
@public_option
def bind(addr: str, aid: str | None, public: bool) -> None:
    """Put a TCP service behind an agent, for whoever its access rules admit.

    A new agent admits nobody. Give --public, or name callers with `a2al agents acl-allow`.
    """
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
    now = open_if_public(api, aid, public=public)
    result = {"aid": aid, "service_tcp": now["service_tcp"], "share": share} | reach(now)
    result |= {"inbound_url": url, "inbound_v1_url": f"{url}v1"}
    output.done(result, f"{aid} serves {result['service_tcp']}. Those it admits call it with `{share}`.", aid)
    mention_reach(now)


async def _is_listening(address: str) -> bool:
    try:
        host, port = network_admin.parse_address(address.strip().removeprefix("http://").removesuffix("/"))
        with anyio.fail_after(PROBE_S):
            async with await anyio.connect_tcp(host or "127.0.0.1", port):
                return True
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--addr") from error
    except OSError:
        return False
