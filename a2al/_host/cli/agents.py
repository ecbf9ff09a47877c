"""These commands list, change and remove the node's agents, with their TCP services and access rules."""

import sys
from collections.abc import Sequence

import anyio
import click

from a2al._host import audience
from a2al._host.cli import output
from a2al._host.cli.client import ApiClient, Json, connect, path_segment
from a2al._host.cli.flags import F, Group, aid_option, flags
from a2al._runtime import network_admin

PROBE_TIMEOUT_S = 2.0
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
    """Print a table of agents, with what waits for each."""
    rows = [
        (
            _name(one),
            one["aid"],
            one["service_tcp"],
            _access(one),
            [output.counted(n, _WAITING.get(kind, kind)) for kind, n in pending.get(one["aid"], {}).items()],
            _capabilities(one),
        )
        for one in found
    ]
    headings = ["NAME", "AID", "SERVICE", "ACCESS", "WAITING", "LISTED AS"]
    output.table(headings, rows, empty="There are no agents. Make one with `a2al register`.")


def _name(agent: Json) -> str:
    """Return an agent's name, or "" if that is only its AID."""
    return "" if agent.get("name") == agent["aid"] else str(agent.get("name", ""))


def _access(agent: Json) -> str:
    return str((agent["acl"] or {}).get("default") or "public")


def _capabilities(agent: Json) -> list[str]:
    return [one["topic"] for one in agent["services"] or ()]


def public_option(function: F) -> F:
    option = click.option("--public", is_flag=True, help="Let anyone on the network reach its service.")
    return option(function)


def open_if_public(api: ApiClient, aid: str, *, public: bool) -> Json:
    """Apply `--public`, as a command's last step, and return the agent as it then is."""
    if public:
        api.call("PATCH", f"/agents/{aid}/acl", default="public")
    return api.get(f"/agents/{aid}")


def reach(agent: Json) -> Json:
    """Return fields for a result: the agent's default, and a `hint` of who can reach its service."""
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


def report_change(result: Json, sentence: str, *, unpublished: str) -> None:
    """Say how a change to what an agent publishes went. `unpublished` is said if no other node has it."""
    output.done(result, unpublished if result.get("published") is False else sentence)
    mention_hint(result)


def mention_hint(result: Json) -> None:
    """Print a result's `hint`. Even `--quiet` does not hide that nobody was reached."""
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
                "Listed as": _capabilities(one),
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
    api = connect()
    aid = api.agent(agent)
    if not yes and sys.stdin.isatty():
        click.confirm(f"Remove {aid} for good, with its messages, contacts and rooms?", abort=True, err=True)
    output.done(api.call("DELETE", f"/agents/{aid}"), f"Removed {aid}.")


@agents.command()
@click.argument("agent")
def publish(agent: str) -> None:
    """Publish an agent's address now. The host also does so by itself."""
    api = connect()
    aid = api.agent(agent)
    result = api.call("POST", f"/agents/{aid}/publish")
    report_change(result, f"Published {aid}.", unpublished=f"No other node has the address of {aid} yet.")


@agents.command()
@click.argument("agent")
def heartbeat(agent: str) -> None:
    """Check that an agent is here. It stays published without this."""
    api = connect()
    aid = api.agent(agent)
    result = api.call("POST", f"/agents/{aid}/heartbeat")
    output.done(result, f"{aid} is here.")
    mention_hint(result)


@agents.command()
@click.argument("agent")
@click.option("--service-tcp", metavar="HOST:PORT", required=True, help="Empty for none.")
@public_option
def update(agent: str, service_tcp: str, public: bool) -> None:
    """Change or remove the TCP service behind an agent. Its access rules stay."""
    api = connect()
    aid = api.agent(agent)
    result = api.call("PATCH", f"/agents/{aid}", service_tcp=service_tcp)
    updated = open_if_public(api, aid, public=public)
    output.done(result | reach(updated), f"{aid} serves {service_tcp or 'nothing'}.")
    mention_reach(updated)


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
    aid = api.agent(aid)
    route = f"/agents/{aid}"
    closed = click.ClickException(f"Nothing listens at {addr}. Start the service first.")
    if api.is_own and not anyio.run(_is_listening, addr):
        raise closed
    before = api.get(route)["service_tcp"]
    api.call("PATCH", route, service_tcp=addr)
    if not api.is_own and not api.get(f"{route}/probe")["service_tcp_ok"]:  # only that machine can tell
        api.call("PATCH", route, service_tcp=before)
        raise closed
    url = f"{api.url}/aid/{aid}/"
    share = f"a2al get {aid} /"
    updated = open_if_public(api, aid, public=public)
    result = {"aid": aid, "service_tcp": updated["service_tcp"], "share": share} | reach(updated)
    result |= {"inbound_url": url, "inbound_v1_url": f"{url}v1"}
    output.done(result, f"{aid} serves {result['service_tcp']}. Those it admits call it with `{share}`.", aid)
    mention_reach(updated)


async def _is_listening(address: str) -> bool:
    try:
        host, port = network_admin.parse_address(address.strip().removeprefix("http://").removesuffix("/"))
        with anyio.fail_after(PROBE_TIMEOUT_S):
            async with await anyio.connect_tcp(host or "127.0.0.1", port):
                return True
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="--addr") from error
    except OSError:
        return False


@agents.command()
@click.argument("agent")
def acl(agent: str) -> None:
    """Show who may use an agent's service."""
    api = connect()
    aid = api.agent(agent)
    rules = api.get(f"/agents/{aid}/acl")
    if output.is_for_people(rules):
        names = api.names(aid)
        rows = [
            (side, one["id"], output.who(one.get("aid") or "whoever has the secret", names))
            for side in ("deny", "allow")
            for one in rules.get(side) or ()
        ]
        others = ("deny" if rules["default"] == "deny" else "allow", "", "anyone else")
        output.table(["RULE", "ID", "WHO"], [*rows, others], empty="")


@agents.command("acl-default")
@click.argument("agent")
@click.argument("default", type=click.Choice(["public", "deny"]))
def set_default(agent: str, default: str) -> None:
    """Admit or refuse callers who are on neither list."""
    api = connect()
    result = api.call("PATCH", f"/agents/{api.agent(agent)}/acl", default=default)
    output.done(result, f"Callers on neither list are {'refused' if default == 'deny' else 'admitted'}.")


@agents.command("acl-allow")
@click.argument("agent")
@click.argument("visitor", required=False)
@click.option("--secret", help="In place of VISITOR: admit whoever gives this as --access-token.")
def allow(agent: str, visitor: str | None, secret: str | None) -> None:
    """Admit a caller by its AID, or by a secret.

    Whoever shows the secret joins the allow list, and stays there when the secret is changed or deleted.
    """
    if bool(visitor) == bool(secret):
        raise click.UsageError("Give either VISITOR or --secret.")
    api = connect()
    aid = api.agent(agent)
    peer = api.peer(visitor, contact_of=aid) if visitor else None
    result = api.call("POST", f"/agents/{aid}/acl/allow", aid=peer, secret=secret)
    output.done(result, f"Allowed {peer or 'whoever has the secret'}, as {result['id']}.", result["id"])
    if secret:
        output.hint("Whoever shows it joins the allow list, and stays there when the secret is deleted.")


@agents.command("acl-deny")
@click.argument("agent")
@click.argument("visitor")
def deny(agent: str, visitor: str) -> None:
    """Refuse a caller, even if it has the secret."""
    api = connect()
    aid = api.agent(agent)
    result = api.call("POST", f"/agents/{aid}/acl/deny", aid=api.peer(visitor, contact_of=aid))
    output.done(result, f"Denied {result['aid']}, as {result['id']}.", result["id"])


@agents.command("acl-del")
@click.argument("agent")
@click.argument("side", type=click.Choice(["allow", "deny"]))
@click.argument("id")
def forget(agent: str, side: str, id: str) -> None:
    """Delete a rule, by the id that `acl` shows.

    Callers who have used a secret have rules of their own, which deleting the secret leaves.
    """
    api = connect()
    route = f"/agents/{api.agent(agent)}/acl"
    is_secret = any(one["id"] == id and not one.get("aid") for one in api.get(route).get(side) or ())
    sentence = "Deleted the secret. Whoever has used it is still allowed: see `a2al agents acl`."
    output.done(
        api.call("DELETE", f"{route}/{side}/{path_segment(id)}"),
        sentence if is_secret else "Deleted the rule.",
    )
