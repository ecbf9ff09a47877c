"""An agent's objects on a running node: storing their files, serving them, and fetching them.

- `objects`: the public `Objects`. Start reading at `Objects.get`.
- `store`: the files that the agent holds, and what this package asks of messages and rooms.
- `client`: finding who may have an object, and asking each in turn.
- `download`: one such attempt, with its connections and streams.
- `server`: serving objects to those that they are shared with.
- `shared_reading`: reading a small object that goes with a message.
- `fetch_activity`: which peers are fetching from that server.
- `upload_queue`: where messages and rooms hand over large files that are to wait at a mailbox.
- `uploader`, `upload_job`, `upload_attempt`: all those uploads, one of them, and its bytes.
- `mailbox_fetch`: finding such a file, and fetching it.
- `releaser`: telling mailboxes which files may go.
- `mailbox_client`: the requests that those make.
- `disk`: paths, and reading and writing files off the event loop.
- `objects_sql`, `uploads_sql`: the queries.
- `objects_admin`: operations that only the `a2al run` host needs.

`messages` and `rooms` build on this package, and it imports neither of them.
"""
