"""An agent's rooms on a running node: storing each replica, and driving the machines of `a2al.core.rooms`.

- `rooms` and `room`: the public `Rooms` and `Room`. Start reading at `Room.append`.
- `arguments`: checks of what users pass to those.
- `manager`: the rooms that an agent has open, and their tasks.
- `replica`: one room's state in memory, kept in step with the database.
- `replicator`: the drivers that dial members, accept their streams, and look up their keys.
- `stream`: the driver of one sync stream.
- `forwarding`: the driver that leaves entries for absent members. `queueing` is its transaction.
- `collecting`: taking the letters that others have left into a replica.
- `mail`: where those two meet the agent's outbox and inbox.
- `entry_files`, `entry_files_sql` and `posted_files_sql`: the small files that wait with entries.
- `unsent`: the warnings of a node that closes with entries or files that only it has.
- `uploads`: what entries need of their large files' uploads to mailboxes.
- `rooms_sql`, `entries_sql`, `marks_sql` and `kept_sql`: the queries.
- `rooms_admin`: operations that only the `a2al run` host needs.

This package builds on `objects` and `messages`, and neither of those imports it.
"""
