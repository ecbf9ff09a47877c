"""An agent's rooms on a running node: storing each replica, and driving the machines of `a2al.core.rooms`.

- `rooms` and `room`: the public `Rooms` and `Room`. Start reading at `Room.append`.
- `arguments`: checks of what users pass to those.
- `manager`: the rooms that an agent has open, and their tasks.
- `replica`: one room's state in memory, kept in step with the database.
- `replicator`: the drivers that dial members, accept their streams, and look up their keys.
- `stream`: the driver of one sync stream.
- `entry_files`, `entry_files_sql`: the small files that wait with entries.
- `uploads`: what entries need of their large files' uploads to mailboxes.
- `rooms_sql` and `entries_sql`: the queries.
- `rooms_admin`: operations that only the `a2al run` host needs.

This package builds on `objects` and `messages`, and neither of those imports it.
"""
