"""This is the command's client of a host's REST API.

A data folder's token goes only to the host that has proved that it knows it.
"""

import os
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any
from urllib.parse import quote

import click
import httpx2

from a2al import AID, InvalidAID
from a2al._host import process
from a2al._host.cli.flags import flags
from a2al.core.json_depth import parse_json

Json = dict[str, Any]

TIMEOUT = httpx2.Timeout(120, connect=process.ANSWER_TIMEOUT_S)
NAME_LIKE_MAX = 32  # longer text was probably meant as an AID
QUOTED_MAX = 56
_AS_FLAGS = {  # the library's advice names its own arguments
    "`Node(turn=...)`": "`a2al run --turn`",
    "Choose another `listen` address": "Choose another --listen, or `--reset listen`",
    "`announce` it": "give that as `--announce`",
    "a `bootstrap` seed that is running, or `wait_for` one": "a `--bootstrap` seed that is running",
    "; `wait_for` waits for it": "",
    "call `serve`": "give it a service, with `a2al inbound bind`",
}


class ApiError(click.ClickException):
    """An error that the host answered with. a2ald gives no `code`."""

    def __init__(self, message: str, code: object = None) -> None:
        super().__init__(message)
        self.code = code


class ApiClient:
    """A connection to one host, which also turns the names that users type into AIDs.

    `is_own` says that the host is the data folder's, and so runs on this machine.
    """

    def __init__(self, http: httpx2.Client, url: str, *, is_own: bool) -> None:
        self.url = url
        self.is_own = is_own
        self._http = http

    def get(self, path: str, /, **query: Any) -> Json:
        return self.send("GET", path, params=_without_none(query))

    def call(self, method: str, path: str, /, **body: Any) -> Json:
        """Send a JSON body, without its None values, and return the answer."""
        return self.send(method, path, json=_without_none(body))

    def tool(self, name: str, /, **arguments: Any) -> Json:
        return self.call("POST", "/mcp/call", tool=name, args=_without_none(arguments))

    def send(self, method: str, path: str, **options: Any) -> Json:
        with self.stream(method, path, **options) as response:
            content = response.read()
        result = _parse(content or b"{}")
        if result is None:
            raise click.ClickException(f"What answers at {self.url} is not an A2AL host. Check --api.")
        return result

    @contextmanager
    def stream(self, method: str, path: str, **options: Any) -> Iterator[httpx2.Response]:
        """Make a request, and yield its response if that is a success. Failures become `ClickException`."""
        try:
            with self._http.stream(method, self.url + path, **options) as response:
                if not response.is_success:
                    raise ApiError(self._reason(response), (_parse(response.read()) or {}).get("code"))
                yield response
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            raise click.ClickException(
                f"No host answers at {self.url} ({error}). Start one with `a2al run`, or check --api."
            ) from error
        except httpx2.LocalProtocolError:  # its text would show the token
            raise click.ClickException("The token has characters that a header cannot hold.") from None
        except httpx2.HTTPError as error:
            reason = str(error) or type(error).__name__
            raise click.ClickException(
                f"The host at {self.url} did not finish answering: {reason}"
            ) from error

    @cached_property
    def agents(self) -> list[Json]:
        """The node's agents, as they were when first asked for."""
        return self.get("/agents")["agents"] or []

    def agent(self, name_or_aid: str | None) -> str:
        """Return a local agent's AID; with None, that of the only one. An AID is never taken for a name."""
        if not self.agents:
            raise click.ClickException("This node has no agent. Make one with `a2al register`.")
        names = ", ".join(one.get("name") or one["aid"] for one in self.agents)
        if name_or_aid is None and len(self.agents) > 1:
            raise click.ClickException(f"This node has several agents. Choose with --aid: {names}.")
        text = name_or_aid or ""
        cause = ""
        try:
            found = [one for one in self.agents if AID(one["aid"]) == AID(text)]
        except InvalidAID as error:
            found = [one for one in self.agents if name_or_aid in (None, one.get("name"))]
            cause = f" {error}" if len(text) > NAME_LIKE_MAX else ""
        if not found:
            raise click.ClickException(f"This node has no agent {_quoted(text)}. It has: {names}.{cause}")
        return str(found[0]["aid"])

    def peer(self, text: str, *, contact_of: str | None = None, or_blocked: bool = False) -> str:
        """Return the AID that `text` gives or names. Names come last, so that no contact can pass for an AID.

        With no `contact_of`, a name that no local agent has is looked for among the contacts of them all.
        """
        try:
            return str(AID(text))
        except InvalidAID as error:
            not_an_aid = str(error)
        named = self._aids_named(text, contact_of, or_blocked=or_blocked)
        if len(set(named)) > 1:
            raise click.ClickException(f"{text!r} names {' and '.join(sorted(set(named)))}. Give the AID.")
        if not named:
            raise click.ClickException(f"{_quoted(text)} is no name that is known here. {not_an_aid}")
        return named[0]

    def _aids_named(self, name: str, contact_of: str | None, *, or_blocked: bool) -> list[str]:
        named = [one["aid"] for one in self.agents if one.get("name") == name]
        if not name or (named and not contact_of):
            return named
        owners = [contact_of] if contact_of else [one["aid"] for one in self.agents]
        for owner in owners:
            lists = self.get(f"/agents/{owner}/chat/contacts")
            known = [*(lists["friends"] or ()), *(lists["out_pending"] or ())]
            named += [one["peer"] for one in known if one.get("name") == name]
            if or_blocked and not named:
                named = [one["peer"] for one in lists.get("blocked") or () if one.get("name") == name]
        return named

    def names(self, me: str) -> dict[str, str]:
        """Return, by AID, what an agent calls its contacts and the node's agents."""
        lists = self.get(f"/agents/{me}/chat/contacts")
        known = [one for key in ("friends", "out_pending", "blocked") for one in lists.get(key) or ()]
        pairs = [(one["peer"], one.get("name")) for one in known]
        pairs += [(one["aid"], one.get("name")) for one in self.agents]
        return {aid: name for aid, name in pairs if name and name != aid}

    def _reason(self, response: httpx2.Response) -> str:
        body = _parse(response.read()) or {}
        if response.status_code == 401:
            return f"The host at {self.url} wants its token. Give the one in its host.json as A2AL_TOKEN."
        if reason := body.get("detail") or body.get("error"):
            return in_flags(str(reason))
        return f"{self.url} answered {response.status_code}: {response.text.strip()[:200]}"


def connect(*, only_own: bool = False) -> ApiClient:
    """Connect to the host that the flags name, or with `only_own` to the data folder's.

    The connection is closed when the command ends.
    """
    given = flags()
    own = process.find(given.folder)
    api = given.api
    if not api and not given.data_dir:  # either flag beats the variable
        api = os.environ.get("A2AL_API", "")
    if api and not only_own:
        url = _base_url(api)
    elif own:
        url = own.api
    else:
        flag = f" --data-dir {shlex.quote(str(given.folder))}" if given.data_dir else ""
        raise click.ClickException(f"No host is running on {given.folder}. Start one with `a2al run{flag}`.")
    own = own.check() if own and own.api == url else None
    token = given.token or (own.token if own else os.environ.get("A2AL_TOKEN"))
    http = httpx2.Client(
        headers={b"authorization": f"Bearer {token}".encode()} if token else {},
        timeout=TIMEOUT,
        trust_env=False,  # a proxy would see the token
        verify=url.startswith("https:"),  # loading the authorities is slow
    )
    client = ApiClient(click.get_current_context().with_resource(http), url, is_own=own is not None)
    if not own and client.get("/health").get("status") != "ok":
        raise click.ClickException(f"What answers at {url} is not an A2AL host. Check --api.")
    return client


def path_segment(text: str) -> str:
    """Escape any text as one segment of a URL's path."""
    if not text:
        raise click.ClickException("An id or a name is empty.")
    return quote(text, safe="").replace(".", "%2E")


def in_flags(advice: str) -> str:
    """Reword the library's advice so that it names the command's flags."""
    for theirs, ours in _AS_FLAGS.items():
        advice = advice.replace(theirs, ours)
    return advice


def _base_url(api: str) -> str:
    url = api.strip().partition("#")[0]  # the page's address has its view there
    url = (url if "://" in url else f"http://{url}").rstrip("/")
    with suppress(httpx2.InvalidURL):
        parsed = httpx2.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 2**16:
            return url
    raise click.ClickException(f"--api is a URL such as http://127.0.0.1:2121, not {api!r}.")


def _quoted(text: str) -> str:
    """Quote text for an error. Long text is cut, since it may be a private key that was pasted by mistake."""
    return repr(text if len(text) <= QUOTED_MAX else text[:8] + "...")


def _without_none(values: Json) -> Json:
    return {name: value for name, value in values.items() if value is not None}


def _parse(content: bytes) -> Json | None:
    with suppress(ValueError):
        result = parse_json(content)
        if isinstance(result, dict):
            return result
    return None
