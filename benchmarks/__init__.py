"""Speed, measured beside a2ald in one run. `make bench` runs it."""
