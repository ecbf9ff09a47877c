"""The web page's files. They hold nothing of the node's, so they are served without the token."""

from importlib import resources
from pathlib import PurePosixPath

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from a2al._host.errors import Refusal

# Not `mimetypes`, which on some systems calls a script plain text.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = [
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{name} 'none'" for name in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    # 'self' covers the gateway too. With this, no text can become markup or the address of a script.
    "require-trusted-types-for 'script'",
]
_HEADERS = {
    "content-security-policy": "; ".join(_POLICY),
    "x-content-type-options": "nosniff",
    "cross-origin-opener-policy": "same-origin",
    "referrer-policy": "same-origin",
    "cache-control": "no-cache",
}


def routes() -> list[Route]:
    """A request's path only picks from what was read here, so it never reaches the disk."""
    files = {
        file.name: (file.read_bytes(), kind)
        for file in (resources.files("a2al._host.web") / "static").iterdir()
        if (kind := _TYPES.get(PurePosixPath(file.name).suffix))
    }

    async def send(request: Request) -> Response:
        if (name := request.path_params.get("name", "index.html")) not in files:
            raise Refusal(404, "not found", f"The page has no file named {name!r:.80}.")
        content, kind = files[name]
        return Response(content, headers=_HEADERS, media_type=kind)

    return [Route("/", send), Route("/page/static/{name}", send)]
