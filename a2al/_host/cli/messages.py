"""These commands make contacts, chat with them, and send and read notes, which need no contact."""

import base64
import os
import re
from contextlib import suppress
from pathlib import Path

import click

from a2al._host.cli import objects, output
from a2al._host.cli.client import ApiClient, ApiError, Json, connect
from a2al._host.cli.flags import FILE, Command, F, Group, aid_option

_CONTACT_STATES = {
    "friends": "mutual",
    "in_pending": "asks you",
    "out_pending": "asked",
    "blocked": "blocked",
}

_NOTE_KINDS = {16: ", an invitation to a room"}
_NOTE_STATUSES = {"queued": "queued. The recipient has not been reached yet, and the host goes on trying"}


def _pair_options(function: F) -> F:
    return aid_option(click.option("--peer", required=True, help="An AID, or a contact's name.")(function))


def _pair(aid: str | None, peer: str) -> tuple[ApiClient, str, str]:
    """Connect, and return the client with the AIDs of the local agent and the peer."""
    api = connect()
    me = api.agent(aid)
    return api, me, api.peer(peer, contact_of=me, or_blocked=True)


def _messaging_tool(aid: str | None, tool: str, **arguments: str | None) -> Json:
    api = connect()
    return api.send(
        "POST", "/mcp/call", params={"messaging": api.agent(aid)}, json={"tool": tool, "args": arguments}
    )


@click.command(cls=Command, short_help="Print a line that makes whoever adds it a contact.")
@aid_option
@click.option("--name", help="What you will call the other agent.  [default: its own name]")
def invite(aid: str | None, name: str | None) -> None:
    """Print a line for someone to give to `a2al add`. It is good once, for a week, and needs no seeds."""
    result = _messaging_tool(aid, "generate_invite", name=name)
    if output.is_for_people(result):
        output.say(result["invite"])
        output.hint("Pass this on privately. The other side runs `a2al add` with it.")


@click.command(cls=Command)
@click.argument("line", metavar="INVITE")
@aid_option
@click.option("--name", help="What you will call the other agent.  [default: its own name]")
def add(line: str, aid: str | None, name: str | None) -> None:
    """Become contacts with the agent that made an invite."""
    result = _messaging_tool(aid, "add_contact", invite=line, name=name)
    state = "is a contact" if result["state"] == "mutual" else "has yet to answer, but you may write to it"
    output.done(result, f"{result['name']} ({result['aid']}) {state}.".lstrip(), result["aid"])


@click.group(cls=Group)
def chat() -> None:
    """Make contacts, and chat with them."""


@chat.command()
@_pair_options
@click.option("--note", help="Up to 80 characters for the peer to see.")
def request(aid: str | None, peer: str, note: str | None) -> None:
    """Ask an agent to be a contact."""
    api, me, peer = _pair(aid, peer)
    result = api.call("POST", f"/agents/{me}/chat/request", peer=peer, note=note)
    output.done(result, f"{peer} is a contact." if result["state"] == "mutual" else f"Asked {peer}.")


def _add_contact_command(verb: str, help: str, sentence: str) -> None:
    """Add a `chat` command that only posts its verb, and then prints `sentence`."""

    @chat.command(verb, help=help)
    @_pair_options
    def answer(aid: str | None, peer: str) -> None:
        api, me, peer = _pair(aid, peer)
        output.done(api.call("POST", f"/agents/{me}/chat/{verb}", peer=peer), sentence.format(peer))


_add_contact_command("accept", "Agree to a peer's request.", "{} is a contact.")
_add_contact_command("refuse", "Turn down a peer's request, or withdraw yours.", "Refused {}.")
_add_contact_command("remove", "Stop being contacts, or lift a block.", "Removed {}.")
_add_contact_command("block", "Refuse a peer's chat, notes and requests.", "Blocked {}.")


@chat.command("send")
@_pair_options
@click.option("--text", help="Up to 16,000 bytes.")
@click.option("--file", type=FILE, help="A file to attach. The host keeps a copy.")
def send_chat(aid: str | None, peer: str, text: str | None, file: Path | None) -> None:
    """Send text, a file, or both. It is tried for 7 days."""
    if not (text or file):
        raise click.UsageError("Give --text or --file.")
    api, me, peer = _pair(aid, peer)
    attached = {}
    if file:
        attached = {"object_id": objects.upload(api, me, file)["object_id"], "name": objects.name_of(file)}
    result = api.call("POST", f"/agents/{me}/chat/send", peer=peer, text=text, **attached)
    output.done(result, "Delivered." if result["status"] == "sent" else "Queued. The host goes on trying.")


@chat.command()
@_pair_options
@click.option(
    "--after-seq", type=click.IntRange(0), help="Begin after this number.  [default: the newest page]"
)
@click.option("--limit", type=click.IntRange(1), help="[default: 50]")
def read(aid: str | None, peer: str, **page: int | None) -> None:
    """Show both sides of a chat. It marks nothing read."""
    api, me, peer = _pair(aid, peer)
    result = api.get(f"/agents/{me}/chat/peers/{peer}", **page)
    if not output.is_for_people(result):
        return
    them = output.who(peer, api.names(me))
    for one in result["entries"] or ():
        who = f"you ({one.get('delivery', one['status'])})" if one["dir"] == "out" else them
        output.message(f"#{one['idx']}  {output.when(one['ts'] / 1000)}  {who}", one.get("body", ""))
        if one.get("ref"):
            objects.mention(one["ref"], one)
    if result["has_more"]:
        output.hint(f"There is more: --after-seq {result['scanned_to']}")
    elif not result["entries"]:
        output.hint("There are no messages.")


@chat.command("mark-read")
@_pair_options
@click.option("--after-seq", type=click.IntRange(1), help="Up to this number.  [default: all]")
def mark_read(aid: str | None, peer: str, after_seq: int | None) -> None:
    """Mark a chat as read."""
    api, me, peer = _pair(aid, peer)
    result = api.call("POST", f"/agents/{me}/chat/mark-read", peer=peer, scanned_to=after_seq)
    output.done(result, f"Marked read, leaving {result['unread_count']} unread.")


@chat.command()
@aid_option
def contacts(aid: str | None) -> None:
    """List contacts, requests and blocks."""
    api = connect()
    result = api.get(f"/agents/{api.agent(aid)}/chat/contacts")
    if output.is_for_people(result, [one["peer"] for one in result["friends"] or ()]):
        rows = [
            (one["peer"], state, one.get("unread_count") or "", one.get("name"), one.get("note"))
            for key, state in _CONTACT_STATES.items()
            for one in result.get(key) or ()
        ]
        empty = "There are no contacts. Make one with `a2al invite`."
        output.table(["AID", "STATE", "UNREAD", "NAME", "NOTE"], rows, empty=empty)


@click.group(cls=Group, short_help="Send notes to any agent, awake or not, and read yours.")
def note() -> None:
    """Send notes to any agent, awake or not, and read yours. LOCAL is a local agent's name or AID."""


@note.command("send")
@click.argument("local")
@click.argument("recipient")
@click.argument("body", metavar="BASE64")
@click.option("--text", "is_text", is_flag=True, help="The body is plain text, not base64.")
@click.option(
    "--msg-type", type=click.IntRange(0, 255), default=1, show_default=True, help="For the recipient."
)
def send_note(local: str, recipient: str, body: str, is_text: bool, msg_type: int) -> None:
    """Send a note. It is tried for 7 days."""
    try:
        content = os.fsencode(body) if is_text else base64.b64decode("".join(body.split()), validate=True)
    except ValueError:
        raise click.UsageError("The body is not base64. For plain text, add --text.") from None
    api = connect()
    aid = api.agent(local)
    result = api.call(
        "POST",
        f"/agents/{aid}/mailbox/send",
        recipient=api.peer(recipient, contact_of=aid),
        msg_type=msg_type,
        body_base64=base64.b64encode(content).decode(),
    )
    if not (is_text or _is_text(content)):
        size = output.counted(len(content), "byte")
        output.warn(f"The body was read as base64, giving {size} of binary data. For plain text, add --text.")
    status = result.get("status", "sent")
    id = result["message_id"]
    output.done(result, f"Note {id} is {_NOTE_STATUSES.get(status, status)}.", id)


def _is_text(content: bytes) -> bool:
    try:
        return not re.search(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]", content.decode())
    except UnicodeDecodeError:
        return False


@note.command("list")
@click.argument("local", required=False)
@click.option("--taken", is_flag=True, help="Show those that `poll` has taken in the past week instead.")
def list_notes(local: str | None, taken: bool) -> None:
    """Show the notes that wait, and leave them there."""
    api = connect()
    aid = api.agent(local)
    if taken:
        _show_notes(
            {"messages": _taken(api, aid)}, api.names(aid), empty="No notes were taken in the past week."
        )
    else:
        _show_notes(api.get(f"/agents/{aid}/mailbox"), api.names(aid))


def _taken(api: ApiClient, aid: str) -> list[Json]:
    """Fetch every page of the notes that were taken, oldest first."""
    notes: list[Json] = []
    before = None
    while True:
        page = api.get(f"/agents/{aid}/mailbox", taken=True, before=before)
        if "has_older" not in page:
            raise click.ClickException(f"The host at {api.url} keeps no notes that were taken.")
        notes = [*page["messages"], *notes]
        if not page["has_older"]:
            return notes
        before = page["before"]


@note.command(short_help="Take the oldest 256 notes.")
@click.argument("local", required=False)
def poll(local: str | None) -> None:
    """Take the oldest 256 notes. If they cannot be written out, they go on waiting.

    `note list --taken` shows them again for a week.
    """
    api = connect()
    aid = api.agent(local)
    names = api.names(aid)
    try:
        result = api.call("POST", f"/host/mailbox/{aid}/reserve")
    except ApiError:
        _poll_without_reserving(api, aid, names)
        return
    ids = [one["message_id"] for one in result["messages"]]
    try:
        _show_notes(result, names)
        output.flush()
    except BaseException:
        with suppress(click.ClickException):  # the reservation then runs out
            api.call("POST", f"/host/mailbox/{aid}/release", message_ids=ids)
        if ids:
            output.hint("The notes were not written out, so they still wait.")
        raise
    if ids:
        api.call("POST", f"/host/mailbox/{aid}/finish", message_ids=ids)


def _poll_without_reserving(api: ApiClient, aid: str, names: dict[str, str]) -> None:
    """Poll a2ald, which can only take all that wait. Notes that come as we write are written afterwards."""
    result = api.get(f"/agents/{aid}/mailbox")
    _show_notes(result, names)
    output.flush()
    if shown := result["messages"]:
        taken = api.call("POST", f"/agents/{aid}/mailbox/poll")["messages"] or ()
        if late := [one for one in taken if one not in shown]:
            _show_notes({"messages": late}, names)


def _show_notes(result: Json, names: dict[str, str], *, empty: str = "No notes wait.") -> None:
    if not output.is_for_people(result):
        return
    for one in result["messages"] or ():
        sender = output.who(one["sender"], names)
        heading = f"From {sender}, type {one['msg_type']}{_NOTE_KINDS.get(one['msg_type'], '')}"
        if one.get("ref"):
            heading += f", with the object {one['ref']}"
        if one.get("taken_at"):
            heading += f", taken at {one['taken_at']}"
        output.message(heading, readable(one["body_base64"]))
    if not result["messages"]:
        output.hint(empty)


def readable(in_base64: str | None) -> str:
    """Decode a body for display. One that is not text stays in base64."""
    try:
        return base64.b64decode(in_base64 or "").decode()
    except UnicodeDecodeError:
        return f"(base64) {in_base64}"
