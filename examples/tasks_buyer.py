"""Start the example seller with local sources, and take each of its services through every stage."""

import asyncio
import runpy
import secrets
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import a2al
from a2al.tasks import Buyer, NotVerified, TooExpensive, verify_deliverable, verify_ledger

make_seller = runpy.run_path(str(Path(__file__).with_name("tasks_seller.py")))["make_seller"]

REPORT = "<h1>Tides</h1><p>The tide rose\n <b>two</b> metres.</p><script>It fell.</script>"
NEWS = ["Nothing yet.", "The bridge is open."]
failures = []


class Sources(BaseHTTPRequestHandler):
    def do_GET(self):
        page = NEWS.pop(0) if self.path == "/news" else REPORT if self.path == "/report" else None
        status = "200 OK" if page else "404 Not Found"
        self.wfile.write(f"HTTP/1.0 {status}\r\nContent-Type: text/html\r\n\r\n{page}".encode())


@contextmanager
def local_sources():
    with ThreadingHTTPServer(("127.0.0.1", 0), Sources) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def cases(site):
    """Each service, an input, and a test of the output."""
    report, gone = f"{site}/report", f"{site}/gone"
    quotes = [
        (report, "rose two metres"),
        (report, "It fell."),
        (report, "two metre"),
        (gone, "x"),
        ("file:///", "x"),
    ]
    audited = [
        (200, "found"),
        (200, "not_found"),
        (200, "not_found"),
        (404, "unchecked"),
        (None, "unchecked"),
    ]
    return [
        (
            "claim.verify",
            {"quote": "The tide rose two metres.", "source": report},
            lambda out: out["verdict"] == "supported",
        ),
        (
            "claim.verify",
            {"quote": "The tide rose.", "source": gone},
            lambda out: out["verdict"] == "unverified",
        ),
        (
            "citation.audit",
            {"citations": [{"url": url, "quote": quote} for url, quote in quotes]},
            lambda out: [(one["status"], one["match"]) for one in out] == audited,
        ),
        (
            "work.evidence",
            {"links": [report, gone]},
            lambda out: [one["status"] for one in out["links"]] == [200, 404],
        ),
        (
            "news.tripwire",
            {"url": f"{site}/news", "phrase": "bridge is open", "checks": 20, "every_s": 0.5},
            lambda out: out["tripped"] and out["checks"] == 2,
        ),
    ]


def show(name, stages):
    failures.extend(stage for stage, passed in stages.items() if not passed)
    print(
        f"{name}:", ", ".join(f"{stage} {'pass' if passed else 'FAIL'}" for stage, passed in stages.items())
    )


async def take_through(me, seller, service, input, is_right):
    buyer, stages = Buyer(seller, agent=me), {}
    stages["discover"] = [listing.aid for listing in await me.discover(service)] == [seller]
    quote = await buyer.quote(service, input)
    try:
        await buyer.order(quote)  # with no `max_price`, nothing is paid
        stages["quote"] = quote.price == 0
    except TooExpensive as error:
        stages["quote"] = error.price == quote.price
    ticket = await buyer.order(quote, max_price="0.05")
    stages["retry"] = await buyer.order(quote, max_price="0.05") == ticket
    stages["private"] = (await me.fetch(seller, f"/v1/tasks/{ticket.task_id}")).status_code == 401
    done = await buyer.collect(ticket, timeout=60)
    stages["result"] = is_right(done.output) and done.sandbox
    status = await me.fetch(
        seller, f"/v1/tasks/{ticket.task_id}", headers={"Authorization": f"Bearer {ticket.read_token}"}
    )
    stages["payment"] = status.json()["charge"] == ("settled" if quote.price else "free")
    try:
        verify_deliverable({**done.document, "output": "changed"}, seller)
        stages["signature"] = False
    except NotVerified:
        stages["signature"] = verify_deliverable(done.document, seller, input=input) == done
    if service == "news.tripwire":
        note = await me.inbox.receive(timeout=60)
        stages["note"] = note.sender == seller and ticket.task_id in note.text
    show(service, stages)
    return done


async def main(site):
    seller = make_seller(admin_token=secrets.token_urlsafe(), min_interval_s=0.5, allow=["127.0.0.1"])
    async with (
        a2al.Node(listen="127.0.0.1:0") as first,
        a2al.Node(listen="127.0.0.1:0", bootstrap=first.address) as second,
        seller.open(checker := await first.agent("checker"), None) as shop,
    ):
        await checker.access.allow(a2al.ANYONE)
        await checker.serve(shop)
        me = await second.agent("buyer")
        done = [await take_through(me, checker.aid, *case) for case in cases(site)]
        head = verify_ledger([line async for line in shop.ledger()], deliverables=done)
        show("ledger", {"chain": head == (await shop.stats())["ledger"]["hash"]})


if __name__ == "__main__":
    with local_sources() as site:
        asyncio.run(main(site))
    sys.exit(bool(failures))
