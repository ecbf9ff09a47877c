"""The `a2al` command is a client of a host's REST API. This module puts its commands together.

These are shared by all commands:

- `flags`: the flags that may stand anywhere on the line.
- `client`: finds the host and calls it.
- `output`: prints for people, for `--json` and for `--quiet`.
- `root`: the first page of help, and how a failure is printed.

Each of the others has the commands of one subject: `hosting`, `node`, `agents`, `keys`, `importing` (with
`a2ald_folder`), `directory`, `calling`, `messages`, `rooms` and `objects`. `calling` is a good first one.

A command's docstring is its `--help`. What is slow to import, such as pydantic, starlette, rich and the MCP
SDK, is imported where it is used, so that a command starts quickly.
"""

from a2al._host.cli import (
    agents,
    calling,
    directory,
    hosting,
    importing,
    keys,
    messages,
    node,
    objects,
    rooms,
    root,
)
from a2al._host.cli.flags import left_out

agents.agents.add_command(keys.register, "new")
agents.agents.add_command(keys.register_ethereum)
agents.agents.add_command(keys.export)
agents.agents.add_command(keys.import_agent)
agents.agents.add_command(directory.topic)
rooms.group.add_command(objects.object_group)


command = root.RootGroup(
    "Run an A2AL node, and use it.\n\nStart with `a2al run`, and then, in another terminal, `a2al register`.",
    {
        "The host": [
            hosting.run,
            hosting.stop,
            node.status,
            node.doctor,
            node.backup,
            node.config,
            hosting.mcp,
            hosting.service,
        ],
        "Agents": [keys.register, agents.agents, keys.identity, agents.inbound, importing.take_over],
        "Finding": [
            directory.publish,
            directory.unpublish,
            directory.search,
            directory.resolve,
            directory.info,
        ],
        "Calling": [calling.get, calling.post, calling.connect_once, calling.tunnel],
        "Messages": [messages.invite, messages.add, messages.chat, messages.note, rooms.group],
        "Other": [
            root.explain,
            root.version,
            left_out("wake", "Have your program follow the host's events, at GET /agents/AID/events."),
            left_out("admin", "Reach a remote host with --api and --token, through TLS or SSH."),
            left_out("update", "Upgrade a2al-node with pip, and restart the host."),
        ],
    },
)
