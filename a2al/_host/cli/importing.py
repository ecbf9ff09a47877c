"""Taking over a2ald's agents.

An agent's TCP service is bound only once all its access rules are in place. Each step fills in only what is
missing, so a second run finishes an interrupted one, and never turns a default of deny back to public.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click

from a2al._host.cli import output
from a2al._host.cli.client import Client, Json, Refused, connect
from a2al._host.cli.flags import Command

if TYPE_CHECKING:
    from a2al._host.cli.a2ald_folder import Rules, Saved


@click.command("import", cls=Command, short_help="Take over the agents in an a2ald data folder.")
@click.argument("folder", type=click.Path(path_type=Path))
def take_over(folder: Path) -> None:
    """Take over the agents in an a2ald data folder, with their listings, TCP services and access lists.

    Stop a2ald first. Its folder is only read, and running this twice does no harm.
    """
    from a2al._host.cli import a2ald_folder

    saved, api = a2ald_folder.read(folder.expanduser()), connect()
    known = {one["aid"] for one in api.agents}
    outcomes = [_bring(api, one, is_known=one.aid in known) for one in saved]
    here = [one["aid"] for one in outcomes if one["status"] != "failed"]
    if output.is_for_people({"agents": outcomes}, here):
        rows = [
            [one[key] for key in ("aid", "status", "service_tcp", "access", "services")] for one in outcomes
        ]
        output.table(["AID", "STATUS", "SERVICE", "ACCESS", "LISTED AS"], rows, empty="It has no agents.")
    if problems := [f"{one['aid']}: {problem}" for one in outcomes for problem in one["problems"]]:
        for problem in problems:
            output.warn(problem)
        raise click.ClickException(f"{output.counted(len(problems), 'part')} could not be imported.")


def _bring(api: Client, saved: "Saved", *, is_known: bool) -> Json:
    problems: list[str] = []
    outcome = {"aid": saved.aid, "status": "failed", "service_tcp": "", "access": "", "services": []}
    route = f"/agents/{saved.aid}"

    @contextmanager
    def noting(loss: str) -> Iterator[None]:
        try:
            yield
        except Refused as error:
            problems.append(f"{loss} {error.message}")

    if not is_known:  # one that is known may have a newer key by now
        with noting("It was not registered."):
            api.call("POST", "/agents", **saved.keys)
        if problems:
            return outcome | {"problems": problems}
    before = api.get(route)
    with noting("Its access rules are incomplete, so its TCP service was not bound."):
        _copy_rules(api, f"{route}/acl", saved.acl, before["acl"])
    if saved.service_tcp and not before["service_tcp"] and not problems:
        with noting("Its TCP service was not bound."):
            api.call("PATCH", route, service_tcp=saved.service_tcp)
    if saved.profile and "profile" not in before:
        with noting("Its profile was left behind."):
            api.call("POST", f"{route}/profile", **saved.profile)
    for listing in saved.listings:
        if not any(one["topic"] == listing.topic for one in before["services"]):
            with noting(f"Its listing under {listing.topic} was left behind."):
                api.call("POST", f"{route}/services", services=[listing.topic], **listing.model_dump())
    if (count := len(set(saved.acl.secrets))) > 1:
        problems.append(
            f"It has {count} secrets, and an agent here has one. All but the last were left behind."
        )
    after = api.get(route)
    return outcome | {
        "status": "already here" if is_known else "imported",
        "service_tcp": after["service_tcp"],
        "access": after["acl"]["default"],
        "services": sorted(one["topic"] for one in after["services"]),
        "problems": problems,
    }


def _copy_rules(api: Client, route: str, theirs: "Rules", ours: Json) -> None:
    """What closes comes before what opens, and a denial on either side wins."""
    if theirs.default == "deny":
        api.call("PATCH", route, default="deny")
    allowed = {one["aid"]: one["id"] for one in ours["allow"] if "aid" in one}
    denied = {one["aid"] for one in ours["deny"]}
    for aid in {one.aid for one in theirs.deny if one.aid} - denied:
        if aid in allowed:
            api.call("DELETE", f"{route}/allow/{allowed[aid]}")
        api.call("POST", f"{route}/deny", aid=aid)
        denied.add(aid)
    for aid in {one.aid for one in theirs.allow if one.aid} - denied - set(allowed):
        api.call("POST", f"{route}/allow", aid=aid)
    if theirs.secrets and not any(one.get("secret_set") for one in ours["allow"]):
        api.call("POST", f"{route}/allow", secret=theirs.secrets[-1])
