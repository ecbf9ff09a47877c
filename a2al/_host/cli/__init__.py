"""The `a2al` command, a client of a host's REST API. What is slow to import is imported where it is used."""

from a2al._host.cli import (
    access,
    agents,
    calling,
    chat,
    doctor,
    finding,
    hosting,
    importing,
    keys,
    node,
    notes,
    objects,
    rooms,
    root,
    service_files,
    tunnels,
)
from a2al._host.cli.flags import left_out

_REGISTERING = {"new": keys.register, "new-eth": keys.register_ethereum}
for _name, _one in _REGISTERING.items():
    agents.agents.add_command(_one, _name)
for _one in (keys.export, keys.import_agent, finding.topic, *access.COMMANDS):
    agents.agents.add_command(_one)
rooms.group.add_command(objects.object_group)
hosting.mcp.add_command(service_files.print_entry)
hosting.mcp.add_command(left_out("add", "`a2al mcp print` gives the entry for you to put in place."))

command = root.Root(
    "Run an A2AL node, and use it.\n\nStart with `a2al run`, and then, in another terminal, `a2al register`.",
    {
        "The host": [
            hosting.run,
            hosting.stop,
            node.status,
            doctor.doctor,
            node.backup,
            node.config,
            hosting.mcp,
            service_files.service,
        ],
        "Agents": [keys.register, agents.agents, keys.identity, agents.inbound, importing.take_over],
        "Finding": [finding.publish, finding.unpublish, finding.search, finding.resolve, finding.info],
        "Calling": [calling.get, calling.post, tunnels.connect_once, tunnels.tunnel],
        "Messages": [chat.invite, chat.add, chat.chat, notes.note, rooms.group],
        "Other": [
            root.explain,
            root.version,
            left_out("wake", "Have your program follow the host's events, at GET /agents/AID/events."),
            left_out("admin", "Reach a remote host with --api and --token, through TLS or SSH."),
            left_out("update", "Upgrade a2al-node with pip, and restart the host."),
        ],
    },
)
