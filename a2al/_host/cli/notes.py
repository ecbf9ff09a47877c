"""Notes, which need no contact and wait for a peer that is asleep."""

import base64
import os
import re
from contextlib import suppress

import click

from a2al._host.cli import output
from a2al._host.cli.client import Client, Json, Refused, connect
from a2al._host.cli.flags import Group

_KINDS = {16: ", an invitation to a room"}
_STATUSES = {"queued": "queued. The recipient has not been reached yet, and the host goes on trying"}


@click.group(cls=Group, short_help="Send notes to any agent, awake or not, and read yours.")
def note() -> None:
    """Send notes to any agent, awake or not, and read yours. LOCAL is a local agent's name or AID."""


@note.command()
@click.argument("local")
@click.argument("recipient")
@click.argument("body", metavar="BASE64")
@click.option("--text", "is_text", is_flag=True, help="The body is plain text, not base64.")
@click.option(
    "--msg-type", type=click.IntRange(0, 255), default=1, show_default=True, help="For the recipient."
)
def send(local: str, recipient: str, body: str, is_text: bool, msg_type: int) -> None:
    """Send a note. It is tried for 7 days."""
    try:
        content = os.fsencode(body) if is_text else base64.b64decode("".join(body.split()), validate=True)
    except ValueError:
        raise click.UsageError("The body is not base64. For plain text, add --text.") from None
    aid = (api := connect()).agent(local)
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
    status, id = result.get("status", "sent"), result["message_id"]
    output.done(result, f"Note {id} is {_STATUSES.get(status, status)}.", id)


def _is_text(content: bytes) -> bool:
    try:
        return not re.search(r"[\x00-\x08\x0e-\x1f\x7f-\x9f]", content.decode())
    except UnicodeDecodeError:
        return False


@note.command("list")
@click.argument("local", required=False)
@click.option("--taken", is_flag=True, help="Show those that `poll` has taken in the past week instead.")
def listed(local: str | None, taken: bool) -> None:
    """Show the notes that wait, and leave them there."""
    aid = (api := connect()).agent(local)
    if taken:
        _show({"messages": _taken(api, aid)}, api.names(aid), empty="No notes were taken in the past week.")
    else:
        _show(api.get(f"/agents/{aid}/mailbox"), api.names(aid))


def _taken(api: Client, aid: str) -> list[Json]:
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
    aid = (api := connect()).agent(local)
    names = api.names(aid)
    try:
        result = api.call("POST", f"/host/mailbox/{aid}/reserve")
    except Refused:
        _poll_without_reserving(api, aid, names)
        return
    ids = [one["message_id"] for one in result["messages"]]
    try:
        _show(result, names)
        output.flush()
    except BaseException:
        with suppress(click.ClickException):  # the reservation then runs out
            api.call("POST", f"/host/mailbox/{aid}/release", message_ids=ids)
        if ids:
            output.hint("The notes were not written out, so they still wait.")
        raise
    if ids:
        api.call("POST", f"/host/mailbox/{aid}/finish", message_ids=ids)


def _poll_without_reserving(api: Client, aid: str, names: dict[str, str]) -> None:
    """a2ald can only take all that wait, so any that come while we write are written afterwards."""
    result = api.get(f"/agents/{aid}/mailbox")
    _show(result, names)
    output.flush()
    if shown := result["messages"]:
        taken = api.call("POST", f"/agents/{aid}/mailbox/poll")["messages"] or ()
        if late := [one for one in taken if one not in shown]:
            _show({"messages": late}, names)


def _show(result: Json, names: dict[str, str], *, empty: str = "No notes wait.") -> None:
    if not output.is_for_people(result):
        return
    for one in result["messages"] or ():
        sender = output.who(one["sender"], names)
        heading = f"From {sender}, type {one['msg_type']}{_KINDS.get(one['msg_type'], '')}"
        heading += f", with the object {one['ref']}" if one.get("ref") else ""
        heading += f", taken at {one['taken_at']}" if one.get("taken_at") else ""
        output.message(heading, readable(one["body_base64"]))
    if not result["messages"]:
        output.hint(empty)


def readable(in_base64: str | None) -> str:
    try:
        return base64.b64decode(in_base64 or "").decode()
    except UnicodeDecodeError:
        return f"(base64) {in_base64}"
