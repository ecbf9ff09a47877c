"""A seller of four checks on the web, each of which claims no more than it has checked.

    A2AL_ADMIN_TOKEN=... python examples/tasks_seller.py DATA_DIR [SEED]

It is a sandbox. To take money, pass `payments=` to `Seller` in its place. Needs the `tasks` extra.
"""

import asyncio
import codecs
import html
import re
import sys
import time
from typing import Annotated, Literal

import anyio
import httpx2
from pydantic import BaseModel, Field, StringConstraints

import a2al
from a2al.tasks import Job, Price, Seller, TaskFailed, guarded_client

Words = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=2000)]
Match = Literal["found", "not_found", "unchecked"]
AT_MOST_20 = Field(min_length=1, max_length=20)
# The buyer chooses the page, and `html.parser` can take quadratic time. No branch here fails once begun.
MARKUP = re.compile(
    r"""<!--.*?(?:-->|\Z)
    | <(script|style|template|noscript)(?=[\s/>]).*?(?:</\1\s*>|\Z)
    | </?(?P<name>[a-z!?][^\s/>]*)(?:[^>=]+|=\s*"[^"]*"?|=\s*'[^']*'?|=)*+>?""",
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)
INLINE = {"a", "abbr", "b", "cite", "code", "em", "i", "mark", "q", "small", "span", "strong", "sub", "u"}
WORD = re.compile(r"([^\W\u2e80-\u9fff]+)")  # Chinese and Japanese put no spaces between words


class Citation(BaseModel):
    url: str
    quote: Words


class Link(BaseModel):
    """`status` is the HTTP status after redirects, or null if there was none, with the `problem`."""

    url: str
    status: int | None = None
    problem: str | None = None


class Audited(Link):
    match: Match


class Verdict(BaseModel):
    verdict: Literal["supported", "not_found", "unverified"]
    source: Link


class Evidence(BaseModel):
    all_links_resolve: bool
    links: list[Link]


class Watch(BaseModel):
    tripped: bool
    checks: int
    unreadable: int


def text_of(response):
    """Raises `ValueError` or `LookupError` if the page cannot be read exactly."""
    kind = response.headers.get("content-type", "").lower()
    charset = codecs.lookup(response.charset_encoding or "utf-8").name
    if response.status_code != 200 or not kind.startswith("text/") or charset in ("idna", "punycode"):
        raise ValueError("It is not a page of text.")
    text = response.content.decode(charset)
    if "html" not in kind:
        return text
    return html.unescape(MARKUP.sub(lambda tag: " " * ((tag["name"] or "").lower() not in INLINE), text))


def mark_words(text):
    """With a line break on each side of each word, so that a match cannot cut one."""
    return "\n".join(WORD.split(" ".join(text.split())))


def find(quote, response) -> Match:
    """Word for word: only white space may differ, and neither end may cut a word."""
    if response is None or quote.isspace():
        return "unchecked"
    try:
        return "found" if mark_words(quote) in mark_words(text_of(response)) else "not_found"
    except (ValueError, LookupError):
        return "unchecked"


def make_seller(*, admin_token=None, min_interval_s=60, **guard):
    """`guard` has options for `guarded_client`."""

    def policy(order):
        if order.service == "news.tripwire" and not order.buyer:
            return "A tripwire sends a note, so order it over A2AL."
        return None

    async def visit(job, url):
        await job.report(1)  # the budget is in requests
        try:
            async with guarded_client(**guard) as http:
                response = await http.get(url)
        except httpx2.HTTPError as error:
            return Link(url=url, problem=str(error) or type(error).__name__), None
        return Link(url=url, status=response.status_code), response

    async def look(job, url, quote):
        link, response = await visit(job, url)
        return link, await anyio.to_thread.run_sync(find, quote, response)

    seller = Seller("Source checks", admin_token=admin_token, sandbox=True, policy=policy)

    @seller.service("claim.verify", price="0.01")
    async def verify(job: Job, quote: Words, source: str) -> Verdict:
        """Says whether a quoted text is in its source word for word, which is not whether it is true."""
        link, match = await look(job, source, quote)
        return Verdict(
            verdict={"found": "supported", "unchecked": "unverified"}.get(match, match), source=link
        )

    @seller.service("citation.audit", price=Price(per={"citations": "0.005"}), timeout=420)
    async def audit(job: Job, citations: Annotated[list[Citation], AT_MOST_20]) -> list[Audited]:
        """Gives each citation's HTTP status, and whether its quote is on the page."""
        looks = [await look(job, citation.url, citation.quote) for citation in citations]
        return [Audited(**link.model_dump(), match=match) for link, match in looks]

    @seller.service("work.evidence", timeout=420)
    async def evidence(job: Job, links: Annotated[list[str], AT_MOST_20]) -> Evidence:
        """Says whether the links offered as evidence of work resolve. It says nothing of the work."""
        found = [(await visit(job, url))[0] for url in links]
        return Evidence(all_links_resolve=all(200 <= (link.status or 0) < 300 for link in found), links=found)

    @seller.service("news.tripwire", price=Price(per={"checks": "0.001"}), timeout=2 * 86400, concurrency=40)
    async def tripwire(
        job: Job,
        url: str,
        phrase: Words,
        checks: Annotated[int, Field(ge=1, le=24)] = 24,
        every_s: Annotated[float, Field(ge=min_interval_s, le=3600)] = 3600,
    ) -> Watch:
        """Looks for a phrase on a page at each interval, and sends a note when it is there."""
        made = unreadable = 0
        for turn in range(checks):
            # The schedule is from the task's acceptance, so a restart passes over the turns that it missed.
            early_s = job.accepted_at + turn * every_s - time.time()
            if early_s < -every_s and turn < checks - 1:
                continue
            await anyio.sleep(max(early_s, 0))
            _, match = await look(job, url, phrase)
            made, unreadable = made + 1, unreadable + (match == "unchecked")
            if match == "found":
                await job.notify(f"The tripwire {job.id} has tripped.")
                break
        if made == unreadable:
            raise TaskFailed("The page could not be read at any check.", "unreadable")
        return Watch(tripped=match == "found", checks=made, unreadable=unreadable)

    return seller


async def main(folder, *seeds):
    async with a2al.Node(folder, listen="127.0.0.1:0", bootstrap=seeds) as node:
        me = await node.agent("checker")
        async with make_seller().open(me, folder) as shop:
            await me.access.allow(a2al.ANYONE)
            await me.serve(shop)
            print(f"Selling as {me.aid}, on a node at {node.address}", flush=True)
            await anyio.sleep_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:])) if sys.argv[1:] else print(__doc__)
