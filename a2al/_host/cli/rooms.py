"""These commands make, join, read and write rooms, which a2ald calls groups."""

import base64
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from a2al._host.cli import messages, objects, output
from a2al._host.cli.client import ApiClient, ApiError, Json, connect
from a2al._host.cli.flags import FILE, F, Group, aid_option
from a2al._runtime.rooms import rooms_admin

_STORED = "The stored count includes bookkeeping, such as members' keys, that `a2al group read` leaves out."


def _room_id(context: click.Context, parameter: click.Parameter, text: str | None) -> str | None:
    """Check `--group-id`, and turn a link into its id."""
    if text is None:
        return None
    text = text.strip()
    if re.fullmatch("[0-9a-fA-F]{64}", text):
        return text
    if "/" not in text:
        raise click.BadParameter("A room's id has 64 hexadecimal digits, as `a2al group list` shows it.")
    try:
        return rooms_admin.link_id(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from error


def _room_options(function: F) -> F:
    option = click.option(
        "--group-id", metavar="ID", required=True, callback=_room_id, help="The room's id, or its link."
    )
    return aid_option(option(function))


def _call(tool: str, aid: str | None, **arguments: Any) -> Json:
    """Call a tool as a local agent. An argument whose name ends in `_aid` may be given as a name."""
    api = connect()
    me = api.agent(aid)
    peers = {
        key: api.peer(one, contact_of=me) for key, one in arguments.items() if one and key.endswith("_aid")
    }
    return api.tool(tool, aid=me, **arguments | peers)


@click.group(cls=Group)
def group() -> None:
    """Share a signed log, and files, among several agents."""


@group.command()
@aid_option
@click.option("--title")
def create(**arguments: Any) -> None:
    """Make a room."""
    result = _call("group_create", **arguments)
    if output.is_for_people(result, [result["group_id"]]):
        output.fields({"Room": result["group_id"], "Link": result["link"]})


@group.command("list")
@aid_option
def listed(aid: str | None) -> None:
    """List an agent's rooms."""
    result = _call("group_list", aid)
    found = result["groups"] or []
    if output.is_for_people(result, [one["group_id"] for one in found]):
        columns = ["group_id", "member_count", "entry_count", "unread_count", "title"]
        rows = [[one.get(name) for name in columns] for one in found]
        output.table(["ID", "MEMBERS", "STORED", "UNREAD", "TITLE"], rows, empty="There are no rooms.")
        if found:
            output.hint(_STORED)


@group.command()
@aid_option
@click.option("--link", help="From the invitation, which `a2al note list` shows.")
@click.option("--group-id", metavar="ID", callback=_room_id, help="With --creator, in place of --link.")
@click.option("--creator", "creator_aid", metavar="AID", help="The agent that made the room.")
@click.option("--peer", "peer_aid", metavar="AID", help="A member to fetch it from, if the creator is away.")
@click.option("--inviter", "inviter_aid", metavar="AID", help="Another member to try.")
@click.option("--title", help="Has no effect: the room has its own.")
def join(**arguments: Any) -> None:
    """Join a room that the agent was invited to. A member must be awake."""
    if not (arguments["link"] or (arguments["group_id"] and arguments["creator_aid"])):
        raise click.UsageError("Give --link, or both --group-id and --creator.")
    result = _call("group_join", **arguments)
    if not result["is_member"]:
        output.is_for_people(result, ())
        raise click.ClickException(f"Not joined. {result.get('sync_error', 'The agent is not a member.')}")
    with suppress(ApiError):  # a2ald cannot take out a single note
        api = connect()
        _finish_invitations(api, api.agent(arguments["aid"]), result["group_id"])
    output.done(result, f"Joined {result['group_id']}.", result["group_id"])


def _finish_invitations(api: ApiClient, me: str, group_id: str) -> None:
    """Take the notes that invite an agent to a room out of its inbox."""
    ids = [
        one.get("message_id")
        for one in api.get(f"/agents/{me}/mailbox")["messages"] or ()
        if rooms_admin.invited_to(one["msg_type"], base64.b64decode(one["body_base64"] or "")) == group_id
    ]
    if ids:
        call = {"tool": "mark_processed", "args": {"wire_ids": ids}}
        api.send("POST", "/mcp/call", params={"messaging": me}, json=call)


@group.command()
@_room_options
@click.option("-y", "--yes", is_flag=True, help="Do not ask, even on a terminal.")
def leave(aid: str | None, group_id: str, yes: bool) -> None:
    """Leave a room, and delete this agent's copy. Its creator cannot."""
    api = connect()
    me = api.agent(aid)
    if not yes and sys.stdin.isatty():
        click.confirm("Leave this room? Coming back needs a new invitation.", abort=True, err=True)
    output.done(api.call("POST", f"/agents/{me}/groups/{group_id}/leave"), f"Left {group_id}.")


@group.command()
@_room_options
@click.option("--target", "target_aid", metavar="AID", required=True, help="An AID, or a contact's name.")
def invite(**arguments: Any) -> None:
    """Make an agent a member, and send it the link."""
    result = _call("group_invite", **arguments)
    output.done(result, "Invited.", result["entry_id"])


@group.command()
@_room_options
@click.option("--body", default="", help="Plain text, up to 2,048 bytes.")
@click.option("--file", type=FILE, help="A file to attach. The host keeps a copy.")
@click.option("--kind", help="[default: msg, or file with --file]")
@click.option("--reply-to", metavar="ID", help="The entry that this answers.")
@click.option("--to", metavar="AID", multiple=True, help="A member to notify. Repeatable.")
def append(aid: str | None, body: str, file: Path | None, to: tuple[str, ...], **arguments: Any) -> None:
    """Write an entry."""
    if not (body or file or arguments["kind"]):
        raise click.UsageError("Give --body or --file.")
    api = connect()
    me = api.agent(aid)
    if file:  # so that a wrong room is refused before a long copy
        api.tool("group_head", aid=me, group_id=arguments["group_id"])
    result = api.tool(
        "group_append",
        aid=me,
        to=[api.peer(one, contact_of=me) for one in to],
        body=base64.b64encode(os.fsencode(body)).decode(),
        ref=objects.upload(api, me, file)["object_id"] if file else None,
        **arguments,
    )
    output.done(result, f"Wrote #{result['seq']}, {result['entry_id']}.", result["entry_id"])


@group.command()
@_room_options
@click.option("--after-seq", type=click.IntRange(0), help="Begin after this number.  [default: the start]")
@click.option("--limit", type=click.IntRange(1), help="[default: 50]")
@click.option("--kind", help="Only entries of this kind, such as msg or file.")
def read(aid: str | None, **arguments: Any) -> None:
    """Show a room's entries, oldest first. It marks nothing read."""
    api = connect()
    me = api.agent(aid)
    result = api.tool("group_read", aid=me, **arguments)
    if not output.is_for_people(result):
        return
    names = api.names(me)
    for one in result["entries"] or ():
        author = output.who(one["author"], names)
        output.message(
            f"#{one['seq']}  {output.when(one['ts'] / 1000)}  {author}  {one['kind']}", _text(one, names)
        )
        if one.get("ref"):
            objects.mention(one["ref"], one.get("file", {}))
        to = [output.who(member, names) for member in one.get("to") or ()]
        for label, value in {"id": one.get("id"), "answers": one.get("reply_to"), "to": to}.items():
            if value:
                output.say(f"  {label} {output.as_text(value)}")
    if result["has_more"]:
        output.hint(f"There is more: --after-seq {result['scanned_to_seq']}")


def _text(entry: Json, names: dict[str, str]) -> str:
    """Return what to show as an entry's text."""
    if entry.get("retracted"):
        return "(retracted)"
    body = entry.get("body")
    if isinstance(body, dict):
        return output.who(body["target_aid"], names)
    if entry.get("text"):
        return str(entry["text"])
    if entry.get("file") and entry["kind"] == "file":  # its body only describes the file
        return ""
    return messages.readable(body)


@group.command()
@_room_options
def head(**arguments: Any) -> None:
    """Show how far a room has got."""
    result = _call("group_head", **arguments)
    if output.is_for_people(result):
        labels = {
            "heads": "Heads",
            "entry_count": "Stored",
            "wanted_count": "Missing",
            "max_seq": "Last number",
            "read_cursor": "Read up to",
            "unread_count": "Unread",
        }
        output.fields({label: result.get(key) for key, label in labels.items()})
        output.hint(_STORED)


@group.command()
@_room_options
def members(aid: str | None, group_id: str) -> None:
    """List a room's members, and how much of it each had stored when it last synced here."""
    api = connect()
    me = api.agent(aid)
    result = api.tool("group_members", aid=me, group_id=group_id)
    found = result["members"] or []
    if output.is_for_people(result, [one["aid"] for one in found]):
        names = api.names(me)
        rows = [(one["aid"], one["role"], one.get("replica_head"), names.get(one["aid"])) for one in found]
        output.table(["AID", "ROLE", "STORED AT LAST SYNC", "NAME"], rows, empty="There are no members.")


@group.command("get-link")
@_room_options
def get_link(**arguments: Any) -> None:
    """Print a room's link, which lets nobody in by itself."""
    result = _call("group_get_link", **arguments)
    if output.is_for_people(result):
        output.say(result["link"])


@group.command("mark-read")
@_room_options
@click.option("--seq", type=click.IntRange(0), required=True, help="Up to this number.")
def mark_read(**arguments: Any) -> None:
    """Mark a room as read."""
    result = _call("group_mark_read", **arguments)
    output.done(result, f"Marked read, leaving {result['unread_count']} unread.")


@group.command()
@_room_options
@click.option("--entry", "entry_id", metavar="ID", required=True, help="An entry of your own.")
def retract(**arguments: Any) -> None:
    """Withdraw an entry. Members may have read it already."""
    result = _call("group_retract", **arguments)
    output.done(result, "Retracted.", result["retract_entry_id"])


@group.command()
@_room_options
@click.option("--peer", "peer_aid", metavar="AID", help="[default: any member]")
def sync(**arguments: Any) -> None:
    """Exchange entries now. They also travel by themselves."""
    result = _call("group_sync", **arguments)
    output.done(result, f"New entries: {result['new_entries']}.")
