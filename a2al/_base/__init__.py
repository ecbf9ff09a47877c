"""What every layer that does I/O builds on: tasks, clocks, errors and argument checks."""
