"""An agent's events, under a2ald's names."""

import anyio

import a2al
from a2al import Agent
from a2al._host.host import Host
from a2al._host.operations import Count, Json, Operations, Wait
from a2al._runtime import node_admin

PAGE = 256

operation = Operations()


async def page(me: Agent, after: int) -> Json:
    """`last_seq` is where the next page starts. A cursor that is not known gives the oldest events kept."""
    found = await node_admin.event_page(me, after, PAGE)
    if truncated := after > found.last_seq or 0 < after < found.oldest_seq - 1:
        found = await node_admin.event_page(me, after := 0, PAGE)
    events = [
        {"seq": event.seq, "ts": int(at * 1000), "type": named[0], "data": named[1]}
        for event, at in found.events
        if (named := _name(event))
    ]
    last_seq = found.events[-1][0].seq if found.events else after
    return {"events": events, "last_seq": last_seq, "oldest_seq": found.oldest_seq, "truncated": truncated}


@operation(tool="a2al_events_poll", only_reads=True)
async def poll(host: Host, me: Agent, after_seq: Count = 0, wait_seconds: Wait = 0) -> Json:
    """Learn what has happened to a local agent: notes, chat, requests to be contacts, and mentions in rooms.
    Pass the last `last_seq` as `after_seq`, and use `wait_seconds` rather than calling again and again.
    Events carry no content: follow up with a2al_mailbox_poll, chat_read or group_read. If `truncated`, some
    were missed.
    """
    deadline = anyio.current_time() + wait_seconds
    while True:
        writes, result = node_admin.writes(host.node), await page(me, after_seq)
        after_seq, left_s = result["last_seq"], deadline - anyio.current_time()
        if result["events"] or result["truncated"]:
            return result
        if after_seq == node_admin.last_event(me):
            if left_s <= 0 or host.stopping.is_set():
                return result
            await host.changed(writes, left_s)


def _name(event: a2al.Event) -> tuple[str, Json] | None:
    match event:
        case a2al.NoteReceived(source=source):
            return "mailbox.received", {
                "count": 1,
                "source": "quic_direct" if source == "direct" else "dht_push",
            }
        case a2al.ContactRequested(peer=peer, waiting=waiting):
            return "chat.invites", {"count": waiting, "peers": [str(peer)]}
        case a2al.ChatReceived(peer=peer, position=position):
            return "chat.received", {"peer": str(peer), "seq": position}
        case a2al.ChatUnread(peer=peer, unread=unread):
            return "chat.unread", {"peer": str(peer), "unread_count": unread}
        case a2al.RoomAppended(room=room, entry=entry):
            return "group.appended", {"group_id": room, "entry_id": entry}
        case a2al.RoomMentioned(peer=peer, room=room, entry=entry):
            return "group.mentioned", {"group_id": room, "entry_id": entry, "from": str(peer)}
        case a2al.RoomUnread(room=room, unread=unread):
            return "group.unread", {"group_id": room, "unread_count": unread}
    return None
