"""`a2al import` takes over the agents in an a2ald data folder.

The host stores a new agent, its default, its lists and its messages in one commit, and its TCP service is
bound only once all its access rules are in place. A second run finishes an interrupted one. Otherwise it adds
only history, since the owner may have changed the rest on purpose.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import click
import httpx2

from a2al._host.cli import output
from a2al._host.cli.client import TIMEOUT, ApiClient, ApiError, Json, connect
from a2al._host.cli.flags import FILE_OR_FOLDER, Command

if TYPE_CHECKING:
    from a2al._host.cli.a2ald_folder import A2aldAgent, SavedRules

_IMPORT_TIMEOUT = httpx2.Timeout(None, connect=TIMEOUT.connect)  # a history may be of any length


@click.command("import", cls=Command, short_help="Take over the agents in an a2ald data folder.")
@click.argument("folder", type=FILE_OR_FOLDER)
def take_over(folder: Path) -> None:
    """Take over the agents in an a2ald data folder: their listings, TCP services and access lists, and their
    contacts, chat, unread notes, rooms and files. Whatever is left behind is counted.

    Stop a2ald first. Its folder is only read, and a second run adds only the history that is missing.
    """
    from a2al._host.cli import a2ald_folder

    given = folder.expanduser()
    saved = a2ald_folder.read(given)
    folder = (given.parent if given.is_file() else given).absolute()
    if str(folder).encode(errors="replace").decode() != str(folder):  # JSON could not carry it to the host
        raise click.ClickException(f"The path {str(folder)!r} is not UTF-8 text. Import by a link to it.")
    a2ald_folder.check_stopped(folder)
    api = connect()
    outcomes = [_import_agent(api, one, folder) for one in saved]
    here = [one for one in outcomes if one["status"] != "failed"]
    for outcome in here:  # once all are here, so that each room finds the keys of its local members
        with _recording_failure(outcome, "Not all its rooms and files were imported."):
            outcome["hidden"] = _import_history(api, outcome, "rooms", folder, aid=outcome["aid"])["hidden"]
    unused = {
        "address book entry": (a2ald_folder.count_address_book(folder), "there is no address book here"),
        "deleted agent": (
            a2ald_folder.count_former_agents(folder, saved),
            "a2ald has its history, and no key",
        ),
    }
    left = [{"kind": kind, "count": count, "reason": why} for kind, (count, why) in unused.items() if count]
    _report(outcomes, left, [one["aid"] for one in here])


def _report(outcomes: list[Json], unused: list[Json], aids: list[str]) -> None:
    """Print what was imported and what was left behind, and fail if anything was lost.

    It is no failure to leave a retracted file, or what is `unused`, which belongs to no agent.
    """
    if output.is_for_people({"agents": outcomes, "left": unused}, aids):
        rows = []
        for one in outcomes:
            added = [_counted(count, kind) for kind, count in one["added"].items()]
            rows.append(
                [one["aid"], one["status"], one["service_tcp"], one["access"], one["services"], added]
            )
        headings = ["AID", "STATUS", "SERVICE", "ACCESS", "LISTED AS", "ADDED"]
        output.table(headings, rows, empty="It has no agents.")
    for part in unused:
        output.hint(_left_behind(part))
    failures = 0
    for one in outcomes:
        for link, count in one["hidden"].items():
            output.hint(
                f"{one['aid']}: {link} has {_counted(count, 'hidden entry')}. "
                "An entry is hidden while its author's key or a parent is missing, or if it fails a check. "
                "Import again once they show, for their files and the read position."
            )
        for line in [*one["problems"], *map(_left_behind, one["left"])]:
            output.warn(f"{one['aid']}: {line}")
        failures += len(one["problems"])
        failures += sum(part["count"] for part in one["left"] if part["kind"] != "retracted file")
    if failures:
        raise click.ClickException(f"{output.counted(failures, 'part')} could not be imported.")


def _left_behind(part: Json) -> str:
    return f"Left behind {_counted(part['count'], part['kind'])}: {part['reason'].rstrip('.')}."


def _counted(number: int, noun: str) -> str:
    if number != 1 and noun.endswith("entry"):
        return f"{number:,} {noun.removesuffix('y')}ies"
    return output.counted(number, noun)


@contextmanager
def _recording_failure(outcome: Json, loss: str) -> Iterator[None]:
    """Add an error from the host to the outcome's problems, and go on after the block."""
    try:
        yield
    except ApiError as error:
        outcome["problems"].append(f"{loss} {error.message}")


def _import_history(api: ApiClient, outcome: Json, part: str, folder: Path, **fields: object) -> Json:
    """Call one of the host's import routes, and add its counts to the outcome."""
    body = {"folder": str(folder), **fields}
    result = api.send("POST", f"/host/import/{part}", json=body, timeout=_IMPORT_TIMEOUT)
    outcome["added"] |= result["added"]
    outcome["left"] += result["left"]
    return result


def _import_agent(api: ApiClient, saved: "A2aldAgent", folder: Path) -> Json:
    """Import one agent with its messages and settings, and return its outcome for the report."""
    problems: list[str] = []
    outcome: Json = {"aid": saved.aid, "status": "failed", "service_tcp": "", "access": "", "services": []}
    outcome |= {"added": {}, "left": [], "hidden": {}, "problems": problems}
    route = f"/agents/{saved.aid}"
    with _recording_failure(outcome, "Nothing of it was imported."):
        result = _import_history(api, outcome, "agent", folder, **saved.keys, acl=saved.acl.without_secrets)
    if problems:
        return outcome
    if result["is_unfinished"]:
        _import_settings(api, saved, outcome)
    after = api.get(route)
    return outcome | {
        "status": "imported" if result["is_new"] else "already here",
        "service_tcp": after["service_tcp"],
        "access": after["acl"]["default"],
        "services": sorted(one["topic"] for one in after["services"]),
    }


def _import_settings(api: ApiClient, saved: "A2aldAgent", outcome: Json) -> None:
    """Import an agent's rules, service, profile and listings. Each step fills in only what is missing."""
    route = f"/agents/{saved.aid}"
    problems = outcome["problems"]
    before = api.get(route)
    with _recording_failure(outcome, "Its access rules are incomplete, so its TCP service was not bound."):
        _copy_rules(api, f"{route}/acl", saved.acl, before["acl"])
    if saved.service_tcp and not before["service_tcp"] and not problems:
        with _recording_failure(outcome, "Its TCP service was not bound."):
            api.call("PATCH", route, service_tcp=saved.service_tcp)
    if saved.profile and "profile" not in before:
        with _recording_failure(outcome, "Its profile was left behind."):
            api.call("POST", f"{route}/profile", **saved.profile)
    for listing in saved.listings:
        if not any(one["topic"] == listing.topic for one in before["services"]):
            with _recording_failure(outcome, f"Its listing under {listing.topic} was left behind."):
                api.call("POST", f"{route}/services", services=[listing.topic], **listing.model_dump())
    count = len(set(saved.acl.secrets))
    if count > 1:
        problems.append(
            f"It has {count} secrets, and an agent here has one. All but the last were left behind."
        )
    api.call("POST", "/host/import/finished", aid=saved.aid)


def _copy_rules(api: ApiClient, route: str, theirs: "SavedRules", ours: Json) -> None:
    """Add a2ald's rules to ours. What closes comes before what opens, and a denial on either side wins."""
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
