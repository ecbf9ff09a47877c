"""The simulator, which runs whole nodes through random faults in virtual time and checks their guarantees.

One random seed picks everything, so a failure can be replayed. Start with `simulate` in
`a2al.testing.__main__`, which runs one of the three scenarios.

- `members`: the scenario in which a few agents work together while faults are injected.
- `sleepers`: the scenario in which notes wait for offline agents while every holder is replaced.
- `shifts`: the scenario in which a team that is seldom on together shares a room and runs jobs. `shift_room`
  and `jobs` are what it does and checks.
- `participant`: one agent with its node, clock and disk, which can be stopped, crashed and restarted.
- `workload`: what the agents of the first two do, all through the public API.
- `faults`: the faults that are injected.
- `checks`: the history of what was sent and seen, and the invariants.

Tests name seeds that are known to reach rare branches and to catch planted bugs. A change in the order of
random draws gives every seed another run, and those tests then have to search for longer.
"""
