"""These commands call an agent's service, by one HTTP request or through a tunnel.

A tunnel is a local port that leads to the service. The host keeps it, so it outlasts the command.
"""

import base64
import os
from typing import Any

import click

from a2al._host.cli import output
from a2al._host.cli.client import ApiClient, ApiError, Json, connect, path_segment
from a2al._host.cli.flags import Command, F, Group, together
from a2al.core.json_depth import parse_json

BODY_BYTES_MAX = 750_000  # in base64, with the headers, it must fit the API's 1 MiB


def caller_options(function: F) -> F:
    return together(
        click.option(
            "--local-aid",
            "--aid",
            "local_aid",
            metavar="AGENT",
            help="The local agent to call as.  [default: the node]",
        ),
        click.option("--access-token", metavar="SECRET", help="The peer's secret, if it has given you one."),
    )(function)


def as_caller(api: ApiClient, local_aid: str | None, access_token: str | None) -> Json:
    """Return the values of `caller_options` as the API takes them."""
    if local_aid:
        local_aid = api.agent(local_aid)
    return {"local_aid": local_aid, "access_token": access_token}


def _request_options(function: F) -> F:
    return together(
        click.argument("aid"),
        click.argument("path", default="/"),
        click.option("-H", "--header", "lines", metavar="NAME:VALUE", multiple=True, help="Repeatable."),
        caller_options,
    )(function)


@click.command(cls=Command)
@_request_options
def get(**request: Any) -> None:
    """GET a path of an agent's service. It fails unless the status is 2xx."""
    _fetch("GET", b"", **request)


@click.command(cls=Command)
@_request_options
@click.option(
    "-d", "--data", default="", metavar="TEXT", help="The body, or @FILE, or @- for standard input."
)
def post(data: str, **request: Any) -> None:
    """POST to a path of an agent's service. A body that is JSON is labelled so."""
    content = os.fsencode(data)
    if data.startswith("@"):
        with click.open_file(data[1:], "rb") as file:
            content = file.read(BODY_BYTES_MAX + 1)
    if len(content) > BODY_BYTES_MAX:
        raise click.ClickException(f"The body is over {BODY_BYTES_MAX:,} bytes. Use `a2al tunnel open`.")
    _fetch("POST", content, **request)


def _fetch(method: str, content: bytes, aid: str, path: str, lines: tuple[str, ...], **caller: Any) -> None:
    """Have the host make one request of an agent, and print the answer."""
    headers = _headers(lines)
    if _is_json(content):
        headers.setdefault("content-type", ["application/json"])
    api = connect()
    request = {"method": method, "path": path, "headers": headers, **as_caller(api, **caller)}
    peer = api.peer(aid, contact_of=request["local_aid"])
    route = f"/fetch/{peer}"
    try:
        answer = api.call("POST", route, **request, body_base64=base64.b64encode(content).decode())
    except ApiError as error:
        if error.code != "access_denied":
            raise
        advice = _denial_advice(api, peer, request["local_aid"])
        raise click.ClickException(" ".join([error.message, *advice])) from error
    body = base64.b64decode(answer["body"] or "")
    status = answer["status"]
    result = {"status": status, "headers": answer["headers"], "body": body.decode(errors="replace")}
    if output.is_for_people(result):
        output.body(body)
    if not 200 <= status < 300:
        raise click.ClickException(f"The service answered {status}.")
    if answer.get("truncated"):
        raise click.ClickException(f"The body was cut at {len(body):,} bytes. Use `a2al tunnel open`.")


def _denial_advice(api: ApiClient, peer: str, local_aid: str | None) -> list[str]:
    advice = [] if local_aid else ["The call was made as the node. To call as an agent, give --local-aid."]
    if any(one["aid"] == peer for one in api.agents):
        caller = local_aid or api.get("/status")["node_aid"]
        advice.append(f"The agent is yours: admit this caller with `a2al agents acl-allow {peer} {caller}`.")
    return advice


def _headers(lines: tuple[str, ...]) -> dict[str, list[str]]:
    headers: dict[str, list[str]] = {}
    for line in lines:
        name, colon, value = line.partition(":")
        if not (colon and name.strip()):
            raise click.BadParameter("It should be NAME:VALUE.", param_hint="--header")
        headers.setdefault(name.strip().lower(), []).append(value.strip())
    return headers


def _is_json(content: bytes) -> bool:
    try:
        parse_json(content)
    except ValueError:
        return False
    return True


def _report_tunnel(result: Json, aid: str, address: str | None, sentence: str) -> None:
    """Print a tunnel's address, or fail if it was denied, which the API answers as a success."""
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
    api = connect()
    caller = as_caller(api, **caller)
    aid = api.peer(aid, contact_of=caller["local_aid"])
    result = api.call("POST", f"/connect/{aid}", **caller)
    _report_tunnel(result, aid, result.get("tunnel"), "It is good for one connection.")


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
    api = connect()
    caller = as_caller(api, **caller)
    aid = api.peer(aid, contact_of=caller["local_aid"])
    settings = {"local_port": local_port, "idle_timeout_sec": idle_timeout}
    result = api.call("POST", f"/tunnel/{aid}", **settings, **caller)
    _report_tunnel(result, aid, result["listen"], f"Close it with `a2al tunnel close {result['id']}`.")


@tunnel.command()
@click.argument("id")
def status(id: str) -> None:
    """Show a tunnel, and how much has passed."""
    output.show(connect().get(f"/tunnel/{path_segment(id)}"))


@tunnel.command()
@click.argument("id")
def close(id: str) -> None:
    """Close a tunnel, and cut its connections."""
    connect().call("DELETE", f"/tunnel/{path_segment(id)}")
    output.done({"closed": True}, f"Closed {id}.")


@tunnel.command()
@click.argument("id")
def reset(id: str) -> None:
    """The same as `close`."""
    connect().call("POST", f"/tunnel/{path_segment(id)}/reset")
    output.done({"closed": True}, f"Closed {id}.")
