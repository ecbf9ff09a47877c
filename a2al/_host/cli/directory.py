"""These commands list an agent under a capability, and look others up.

Some read an agent card, which is what an A2A or MCP service says of itself. Any part of a card may be
missing, or of another type.
"""

import base64
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import click
import httpx2

from a2al._host.cli import agents, output
from a2al._host.cli.client import ApiClient, ApiError, Json, connect, path_segment
from a2al._host.cli.flags import Command, F, Group, aid_option, together
from a2al.core.json_depth import is_shallow, parse_json

PROFILE_TYPE = 2
_NAT_TYPES = {1: "none or full-cone", 2: "restricted", 3: "port-restricted", 4: "symmetric"}

CARD_PATHS = {
    "/.well-known/agent.json": "a2a",
    "/.well-known/agent-card.json": "a2a",
    "/.well-known/mcp.json": "mcp",
}
CARD_BYTES_MAX = 2**20
BRIEF_MAX = 140
TAGS_MAX = 6
CARD_TIMEOUT_S = 10.0


def _listing_options(function: F) -> F:
    return together(
        click.option("--name", help="The name to show."),
        click.option("--brief", help="What it does, in up to 140 characters."),
        click.option("--url", help="A page about it, kept as meta.url."),
        click.option("--protocol", "protocols", multiple=True, help="Such as http, mcp or a2a. Repeatable."),
        click.option("--tag", "tags", multiple=True, help="Repeatable."),
        click.option("--ttl", type=int, help="Has no effect: a listing lasts while the host runs."),
    )(function)


def _advertise(api: ApiClient, aid: str, services: Sequence[str], url: str | None, **listing: Any) -> Json:
    meta = {"url": url} if url else None
    return api.call("POST", f"/agents/{aid}/services", services=services, meta=meta, **listing)


def _report_listed(api: ApiClient, result: Json, aid: str, services: Sequence[str]) -> None:
    names = ", ".join(services)
    unpublished = f"{aid} will be listed under {names} once another node has heard."
    agents.report_change(result, f"{aid} is listed under {names}.", unpublished=unpublished)
    agents.mention_reach(api.get(f"/agents/{aid}"))


def _withdraw(agent: str | None, service: str) -> None:
    api = connect()
    aid = api.agent(agent)
    if not any(one["topic"] == service for one in api.get(f"/agents/{aid}")["services"] or ()):
        raise click.ClickException(f"{aid} is not listed under {service!r}.")
    result = api.call("DELETE", f"/agents/{aid}/services/{path_segment(service)}")
    unpublished = f"{aid} has dropped its listing under {service}, but other nodes have not been told yet."
    agents.report_change(result, f"{aid} is no longer listed under {service}.", unpublished=unpublished)


@click.command(cls=Command, short_help="List an agent under a capability.")
@click.argument("service")
@aid_option
@_listing_options
@click.option("--from", "card_url", metavar="URL", help="Fill in the rest from this service's agent card.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before publishing what the card says.")
def publish(service: str, aid: str | None, card_url: str | None, yes: bool, **listing: Any) -> None:
    """List an agent under a capability, such as lang.translate, for `a2al search` to find."""
    api = connect()
    aid = api.agent(aid)
    if card_url:
        card = _find_card(card_url)
        listing = {name: given or card.get(name) for name, given in listing.items()}
        if not yes and sys.stdin.isatty():
            for name, value in listing.items():
                if value:
                    output.warn(f"{name}: {output.as_text(value)}")
            click.confirm("Publish this?", abort=True, err=True)
    result = _advertise(api, aid, [service], **listing) | {"aid": aid, "service": service}
    _report_listed(api, result, aid, [service])


@click.command(cls=Command)
@click.argument("service")
@aid_option
def unpublish(service: str, aid: str | None) -> None:
    """Take a listing away."""
    _withdraw(aid, service)


@click.group(cls=Group)
def topic() -> None:
    """Add and remove an agent's listings."""


@topic.command("add")
@click.argument("agent")
@click.argument("services", metavar="SERVICE...", nargs=-1, required=True)
@_listing_options
def add_topics(agent: str, services: tuple[str, ...], **listing: Any) -> None:
    """List an agent under some capabilities."""
    api = connect()
    aid = api.agent(agent)
    _report_listed(api, _advertise(api, aid, services, **listing), aid, services)


@topic.command("del")
@click.argument("agent")
@click.argument("service")
def delete_topic(agent: str, service: str) -> None:
    """Take a listing away."""
    _withdraw(agent, service)


@click.command(cls=Command)
@click.argument("services", metavar="SERVICE...", nargs=-1, required=True)
@click.option("--filter-protocol", "protocols", multiple=True, help="It must have one of these. Repeatable.")
@click.option("--filter-tag", "tags", multiple=True, help="It must have all of these. Repeatable.")
def search(services: tuple[str, ...], **wanted: tuple[str, ...]) -> None:
    """Find the agents that list all of these capabilities."""
    result = connect().call("POST", "/discover", services=services, filter=wanted)
    found = result["entries"] or []
    if output.is_for_people(result, [one["aid"] for one in found]):
        columns = ["aid", "name", "protocols", "tags", "brief"]
        rows = [[one.get(name) for name in columns] for one in found]
        output.table([*map(str.upper, columns)], rows, empty="None was found. Names must match exactly.")
    agents.mention_hint(result)


@click.command(cls=Command)
@click.argument("aid")
def resolve(aid: str) -> None:
    """Show where an agent last said that it was."""
    api = connect()
    result = api.call("POST", f"/resolve/{api.peer(aid)}")
    if output.is_for_people(result, result["endpoints"] or ()):
        output.fields(_location_fields(result))
    agents.mention_hint(result)


@click.command(cls=Command)
@click.argument("aid")
def info(aid: str) -> None:
    """Show an agent's address, its profile and its agent card."""
    api = connect()
    aid = api.peer(aid)
    found = api.call("POST", f"/resolve/{aid}")
    records = api.get(f"/resolve/{aid}/records", type=PROFILE_TYPE)["records"] or ()
    profile: Json = next((one["profile"] for one in records if "profile" in one), {})
    card = _card_of(api, aid)
    if output.is_for_people({"resolve": found, "profile": profile or None, "card": card}):
        from_card = {name: value for name, value in _card_summary(card or {}).items() if value}
        details = profile | from_card
        shown = {name.title(): details.get(name) for name in ("name", "brief", "protocols", "skills", "tags")}
        output.fields(_location_fields(found) | shown | {"URL": details.get("url")})
    agents.mention_hint(found)


def _location_fields(found: Json) -> Json:
    return {
        "AID": found["address"],
        "Endpoints": found["endpoints"],
        "NAT": _NAT_TYPES.get(found["nat_type"], "unknown"),
        "As of": output.when(found["timestamp"]),
    }


def _card_of(api: ApiClient, aid: str) -> Json | None:
    """Fetch an agent's card through the host, or return None if it shows none."""
    with suppress(ApiError):  # it is asleep or closed, or serves nothing
        for path in CARD_PATHS:
            answer = api.call("POST", f"/fetch/{aid}", path=path)
            if answer["status"] != 200:
                continue
            if card := _parse_card(base64.b64decode(answer["body"] or "")):
                return card
    return None


def _parse_card(content: bytes) -> Json | None:
    """Return the card in some bytes, or None if they are not a JSON object of a safe size."""
    with suppress(ValueError):
        card = parse_json(content, parse_constant=str) if len(content) <= CARD_BYTES_MAX else None
        if isinstance(card, dict) and is_shallow(card):  # indented, it grows with its depth squared
            return card
    return None


def _card_summary(card: Json) -> Json:
    """Return a card as the fields of a listing, with the names of its `skills`."""
    parts = [one for key in ("skills", "tools") for one in _list(card.get(key)) if isinstance(one, dict)]
    tags = [tag for one in parts for tag in _list(one.get("tags")) if _text(tag)]
    skills = [_text(one.get("name") or one.get("id")) for one in parts]
    return {
        "name": _text(card.get("name")),
        "brief": _text(card.get("description"))[:BRIEF_MAX],
        "url": _text(card.get("url")),
        "tags": list(dict.fromkeys(tags))[:TAGS_MAX],
        "skills": [name for name in skills if name],
    }


def _find_card(url: str) -> Json:
    """Return the summary of the card at that URL, or at a usual place under it, with its `protocols`."""
    usual_places = [url.rstrip("/") + path for path in CARD_PATHS]
    places = [url] if url.endswith(".json") else [*usual_places, url]
    for place in places:
        if card := _download_card(place):
            protocols = [kind for path, kind in CARD_PATHS.items() if place.endswith(path)]
            return _card_summary(card) | {"protocols": protocols}
    raise click.ClickException(f"There is no agent card at {url}.")


def _download_card(url: str) -> Json | None:
    content = b""
    try:
        with httpx2.stream("GET", url, timeout=CARD_TIMEOUT_S) as response:
            if not response.is_success:
                return None
            for piece in response.iter_bytes():
                content += piece
                if len(content) > CARD_BYTES_MAX:
                    return None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise click.ClickException(f"{url} cannot be read: {error}") from error
    return _parse_card(content)


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _list(value: object) -> list[object]:
    return value if isinstance(value, list) else []
