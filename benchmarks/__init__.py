"""Speed, measured beside HTTPS, NATS and a2ald in one run. `make bench` runs it."""
