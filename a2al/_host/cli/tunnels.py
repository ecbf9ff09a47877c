"""Local ports that lead to agents' services. The host keeps them, so they outlast the command."""

from typing import Any

import click

from a2al._host.cli import output
from a2al._host.cli.calling import as_caller, caller_options
from a2al._host.cli.client import Json, connect, part
from a2al._host.cli.flags import Command, Group


def _report(result: Json, aid: str, address: str | None, sentence: str) -> None:
    """A refusal comes as a success, with `allowed` false."""
    if not result["allowed"]:
        output.is_for_people(result, ())
        raise click.ClickException(f"{aid} denies access. Try another --local-aid, or --access-token.")
    if output.is_for_people(result):
        output.say(address)
        output.hint(sentence)


@click.command("connect", cls=Command)
@click.argument("aid")
@caller_options
def connect_once(aid: str, **caller: Any) -> None:
    """Print a local address for one TCP session with an agent."""
    caller = as_caller(api := connect(), **caller)
    aid = api.peer(aid, contact_of=caller["local_aid"])
    result = api.call("POST", f"/connect/{aid}", **caller)
    _report(result, aid, result.get("tunnel"), "It is good for one connection.")


@click.group(
    cls=Group, invoke_without_command=True, short_help="List, open and close lasting local ports to agents."
)
@click.pass_context
def tunnel(context: click.Context) -> None:
    """Keep local ports that lead to agents' services, or with no command list them."""
    if not context.invoked_subcommand:
        result = connect().get("/tunnel")
        found = result["tunnels"] or []
        if output.is_for_people(result, [one["id"] for one in found]):
            columns = ["id", "listen", "remote_aid", "active_conns", "bytes_up", "bytes_down"]
            rows = [[one[name] for name in columns] for one in found]
            output.table(["ID", "LISTEN", "PEER", "OPEN", "UP", "DOWN"], rows, empty="No tunnel is open.")


@tunnel.command("open")
@click.argument("aid")
@caller_options
@click.option(
    "--local-port", type=click.IntRange(0, 65535), metavar="PORT", help="[default: any that is free]"
)
@click.option(
    "--idle-timeout",
    type=click.IntRange(-1),
    metavar="SECONDS",
    help="Close it when unused for this long; -1 for never.  [default: 360]",
)
def open_tunnel(aid: str, local_port: int | None, idle_timeout: int | None, **caller: Any) -> None:
    """Open a tunnel, and print its address. Only programs of the host's own user can use it."""
    caller = as_caller(api := connect(), **caller)
    aid = api.peer(aid, contact_of=caller["local_aid"])
    settings = {"local_port": local_port, "idle_timeout_sec": idle_timeout}
    result = api.call("POST", f"/tunnel/{aid}", **settings, **caller)
    _report(result, aid, result["listen"], f"Close it with `a2al tunnel close {result['id']}`.")


@tunnel.command()
@click.argument("id")
def status(id: str) -> None:
    """Show a tunnel, and how much has passed."""
    output.show(connect().get(f"/tunnel/{part(id)}"))


@tunnel.command()
@click.argument("id")
def close(id: str) -> None:
    """Close a tunnel, and cut its connections."""
    connect().call("DELETE", f"/tunnel/{part(id)}")
    output.done({"closed": True}, f"Closed {id}.")


@tunnel.command()
@click.argument("id")
def reset(id: str) -> None:
    """The same as `close`."""
    connect().call("POST", f"/tunnel/{part(id)}/reset")
    output.done({"closed": True}, f"Closed {id}.")
