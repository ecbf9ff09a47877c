"""Agent cards: what an A2A or MCP service says of itself. Any part may be missing, or of another type."""

import json
from contextlib import suppress

import click
import httpx2

from a2al._base.json_depth import is_shallow
from a2al._host.cli.client import Json

PATHS = {
    "/.well-known/agent.json": "a2a",
    "/.well-known/agent-card.json": "a2a",
    "/.well-known/mcp.json": "mcp",
}
BYTES_MAX = 2**20
BRIEF_MAX = 140
TAGS_MAX = 6
FETCH_S = 10.0


def parse(content: bytes) -> Json | None:
    with suppress(ValueError, RecursionError):
        card = json.loads(content, parse_constant=str) if len(content) <= BYTES_MAX else None
        if isinstance(card, dict) and is_shallow(card):  # indented, it grows with its depth squared
            return card
    return None


def summary(card: Json) -> Json:
    """As the fields of a listing, and the names of its `skills`."""
    parts = [one for key in ("skills", "tools") for one in _list(card.get(key)) if isinstance(one, dict)]
    tags = [tag for one in parts for tag in _list(one.get("tags")) if _text(tag)]
    return {
        "name": _text(card.get("name")),
        "brief": _text(card.get("description"))[:BRIEF_MAX],
        "url": _text(card.get("url")),
        "tags": list(dict.fromkeys(tags))[:TAGS_MAX],
        "skills": [name for one in parts if (name := _text(one.get("name") or one.get("id")))],
    }


def download(url: str) -> Json:
    """The summary of the card at that URL, or at a usual place under it, with its `protocols`."""
    base = url.rstrip("/")
    for place in [url] if url.endswith(".json") else [*(base + path for path in PATHS), url]:
        if card := _download(place):
            return summary(card) | {
                "protocols": [kind for path, kind in PATHS.items() if place.endswith(path)]
            }
    raise click.ClickException(f"There is no agent card at {url}.")


def _download(url: str) -> Json | None:
    content = b""
    try:
        with httpx2.stream("GET", url, timeout=FETCH_S) as response:
            for piece in response.iter_bytes() if response.is_success else ():
                if len(content := content + piece) > BYTES_MAX:
                    return None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise click.ClickException(f"{url} cannot be read: {error}") from error
    return parse(content)


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _list(value: object) -> list[object]:
    return value if isinstance(value, list) else []
