"""This package is the host's HTTP port. Start with `app.open_app`.

- `app`: puts the routes together, and serves the web page, whose files are in `static`.
- `guard`: decides who may use the port.
- `rest`: offers the operations as routes, and moves objects as raw bytes.
- `event_streams`: server-sent events.
- `metrics`: the metrics, for Prometheus.
- `gateway`: forwards plain HTTP to other agents.
"""
