"""An agent's service, and its calls to the services of others.

Every call is one stream that begins with an admission. Start at `client` for the caller's half of that, and
at `server` for the other half.

- `access` keeps the rules on who is admitted.
- `service` runs the user's app, handler or TCP service on the streams that `server` has admitted.
- `streams` gives users an admitted stream as it is, and `tcp_proxy` joins one to a TCP connection.
- `http_fetch` makes an HTTP request on a stream, and `http_transport` does that for an httpx2 client. Both
  are imported at first use, because httpx2 is slow to import.
- `asgi_http`, `asgi_websocket` and `asgi_lifespan` serve an ASGI app, each for one type of scope.
- `app_types` tells an ASGI app from a WSGI one.
- `caller` tells an app who made a request, and `starlette_errors` has its errors for Starlette's requests.
- `http_monitoring` has the spans, the durations and the log of HTTP requests.
- `service_admin` has the operations that only the `a2al run` host needs.
"""
