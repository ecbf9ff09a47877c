"""The host's side. Start at `startup`, which puts the other parts together.

- `host` is the public `Host`, and `planning` has the charter and the planner that it is given.
- `sequencer` is the one writer of the log, and keeps the log's time.
- `admission` gives out seats.
- `readers` keeps track of who reads the log.
- `routes` has the HTTP routes, and streams the draft's feed.
"""
