"""What every layer that does I/O builds on.

`concurrency` has tasks and timers, and `driver` the loop that runs a machine of the core. `environment` has
the clocks, randomness and threads that tests replace. `forks` keeps a forked child off its parent's nodes.
`telemetry` and `metrics` report to OpenTelemetry, if the program uses it. The rest are the public errors and
small checks.
"""
