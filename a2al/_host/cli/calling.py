"""One HTTP request to an agent."""

import base64
import json
import os
from typing import Any

import click

from a2al._host.cli import output
from a2al._host.cli.client import Client, Json, Refused, connect
from a2al._host.cli.flags import Command, F, together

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


def as_caller(api: Client, local_aid: str | None, access_token: str | None) -> Json:
    return {"local_aid": local_aid and api.agent(local_aid), "access_token": access_token}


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
    headers = _headers(lines)
    if _is_json(content):
        headers.setdefault("content-type", ["application/json"])
    api = connect()
    request = {"method": method, "path": path, "headers": headers, **as_caller(api, **caller)}
    peer = api.peer(aid, contact_of=request["local_aid"])
    route = f"/fetch/{peer}"
    try:
        answer = api.call("POST", route, **request, body_base64=base64.b64encode(content).decode())
    except Refused as error:
        if error.code != "access_denied":
            raise
        advice = _after_denial(api, peer, request["local_aid"])
        raise click.ClickException(" ".join([error.message, *advice])) from error
    body, status = base64.b64decode(answer["body"] or ""), answer["status"]
    if output.is_for_people(
        {"status": status, "headers": answer["headers"], "body": body.decode(errors="replace")}
    ):
        output.body(body)
    if not 200 <= status < 300:
        raise click.ClickException(f"The service answered {status}.")
    if answer.get("truncated"):
        raise click.ClickException(f"The body was cut at {len(body):,} bytes. Use `a2al tunnel open`.")


def _after_denial(api: Client, peer: str, local_aid: str | None) -> list[str]:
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
        json.loads(content)
    except (ValueError, RecursionError):
        return False
    return True
