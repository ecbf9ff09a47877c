"""Listing an agent under a capability, and looking others up."""

import base64
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import click

from a2al._host.cli import agents, cards, output
from a2al._host.cli.client import Client, Json, Refused, connect, part
from a2al._host.cli.flags import Command, F, Group, aid_option, together

PROFILE_TYPE = 2
_NAT_TYPES = {1: "none or full-cone", 2: "restricted", 3: "port-restricted", 4: "symmetric"}


def _listing_options(function: F) -> F:
    return together(
        click.option("--name", help="The name to show."),
        click.option("--brief", help="What it does, in up to 140 characters."),
        click.option("--url", help="A page about it, kept as meta.url."),
        click.option("--protocol", "protocols", multiple=True, help="Such as http, mcp or a2a. Repeatable."),
        click.option("--tag", "tags", multiple=True, help="Repeatable."),
        click.option("--ttl", type=int, help="Has no effect: a listing lasts while the host runs."),
    )(function)


def _advertise(api: Client, aid: str, services: Sequence[str], url: str | None, **listing: Any) -> Json:
    meta = {"url": url} if url else None
    return api.call("POST", f"/agents/{aid}/services", services=services, meta=meta, **listing)


def _report_listed(api: Client, result: Json, aid: str, services: Sequence[str]) -> None:
    names = ", ".join(services)
    unheard = f"{aid} will be listed under {names} once another node has heard."
    agents.report_change(result, f"{aid} is listed under {names}.", unheard=unheard)
    agents.mention_reach(api.get(f"/agents/{aid}"))


def _withdraw(agent: str | None, service: str) -> None:
    aid = (api := connect()).agent(agent)
    if not any(one["topic"] == service for one in api.get(f"/agents/{aid}")["services"] or ()):
        raise click.ClickException(f"{aid} is not listed under {service!r}.")
    result = api.call("DELETE", f"/agents/{aid}/services/{part(service)}")
    unheard = f"{aid} has dropped its listing under {service}, but other nodes have not been told yet."
    agents.report_change(result, f"{aid} is no longer listed under {service}.", unheard=unheard)


@click.command(cls=Command, short_help="List an agent under a capability.")
@click.argument("service")
@aid_option
@_listing_options
@click.option("--from", "card_url", metavar="URL", help="Fill in the rest from this service's agent card.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask before publishing what the card says.")
def publish(service: str, aid: str | None, card_url: str | None, yes: bool, **listing: Any) -> None:
    """List an agent under a capability, such as lang.translate, for `a2al search` to find."""
    aid = (api := connect()).agent(aid)
    if card_url:
        card = cards.download(card_url)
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
    aid = (api := connect()).agent(agent)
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
        output.fields(_whereabouts(result))
    agents.mention_hint(result)


@click.command(cls=Command)
@click.argument("aid")
def info(aid: str) -> None:
    """Show an agent's address, its profile and its agent card."""
    aid = (api := connect()).peer(aid)
    found = api.call("POST", f"/resolve/{aid}")
    records = api.get(f"/resolve/{aid}/records", type=PROFILE_TYPE)["records"] or ()
    profile: Json = next((one["profile"] for one in records if "profile" in one), {})
    card = _card_of(api, aid)
    if output.is_for_people({"resolve": found, "profile": profile or None, "card": card}):
        said = profile | {name: value for name, value in cards.summary(card or {}).items() if value}
        shown = {name.title(): said.get(name) for name in ("name", "brief", "protocols", "skills", "tags")}
        output.fields(_whereabouts(found) | shown | {"URL": said.get("url")})
    agents.mention_hint(found)


def _whereabouts(found: Json) -> Json:
    return {
        "AID": found["address"],
        "Endpoints": found["endpoints"],
        "NAT": _NAT_TYPES.get(found["nat_type"], "unknown"),
        "As of": output.when(found["timestamp"]),
    }


def _card_of(api: Client, aid: str) -> Json | None:
    with suppress(Refused):  # it is asleep or closed, or serves nothing
        for path in cards.PATHS:
            answer = api.call("POST", f"/fetch/{aid}", path=path)
            if answer["status"] == 200 and (card := cards.parse(base64.b64decode(answer["body"] or ""))):
                return card
    return None
