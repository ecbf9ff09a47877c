"""Contacts, the invites that make them, and chat between them."""

from pathlib import Path

import click

from a2al._host.cli import objects, output
from a2al._host.cli.client import Client, Json, connect
from a2al._host.cli.flags import FILE, Command, F, Group, aid_option

_STATES = {"friends": "mutual", "in_pending": "asks you", "out_pending": "asked", "blocked": "blocked"}
_ANSWERS = {
    "accept": ("Agree to a peer's request.", "{} is a contact."),
    "refuse": ("Turn down a peer's request, or withdraw yours.", "Refused {}."),
    "remove": ("Stop being contacts, or lift a block.", "Removed {}."),
    "block": ("Refuse a peer's chat, notes and requests.", "Blocked {}."),
}


def _pair_options(function: F) -> F:
    return aid_option(click.option("--peer", required=True, help="An AID, or a contact's name.")(function))


def _pair(aid: str | None, peer: str) -> tuple[Client, str, str]:
    me = (api := connect()).agent(aid)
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
    if output.is_for_people(result := _messaging_tool(aid, "generate_invite", name=name)):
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


def _add_answer(verb: str, help: str, said: str) -> None:
    @chat.command(verb, help=help)
    @_pair_options
    def answer(aid: str | None, peer: str) -> None:
        api, me, peer = _pair(aid, peer)
        output.done(api.call("POST", f"/agents/{me}/chat/{verb}", peer=peer), said.format(peer))


for _verb, _words in _ANSWERS.items():
    _add_answer(_verb, *_words)


@chat.command()
@_pair_options
@click.option("--text", help="Up to 16,000 bytes.")
@click.option("--file", type=FILE, help="A file to attach. The host keeps a copy.")
def send(aid: str | None, peer: str, text: str | None, file: Path | None) -> None:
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
    if not output.is_for_people(result := api.get(f"/agents/{me}/chat/peers/{peer}", **page)):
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
            for key, state in _STATES.items()
            for one in result.get(key) or ()
        ]
        empty = "There are no contacts. Make one with `a2al invite`."
        output.table(["AID", "STATE", "UNREAD", "NAME", "NOTE"], rows, empty=empty)
