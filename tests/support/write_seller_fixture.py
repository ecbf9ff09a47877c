"""Write a seller's books for later releases to open: `python -m tests.support.write_seller_fixture FOLDER`.

Its keys come from a public seed, which is not the one that tests use, or ids would repeat.
"""

import json
import sys
from pathlib import Path

import anyio

import a2al.testing
from tests.support.tasks_fixtures import stall, trading

TEXTS = "done", "running", "queued"


async def write(network, folder):
    async with network.node() as node:
        bob = await node.agent("bob")
        async with trading(stall(sandbox=True, service={"concurrency": 1}), bob, bob, folder) as m:
            quotes = [
                await m.buyer.quote("text.paid", {"text": one, "seconds": 20, "units": 1})
                for one in TEXTS * 2
            ]
            tickets = [(await m.buyer.order(quote, max_price=1)).document for quote in quotes[:3]]
            facts = {"tickets": tickets, "key": await m.shop.issue_key("kept")}
            await anyio.sleep(25)
            await m.shop.kill()
    bob.identity.save(folder / "identity.json")
    (folder / "facts.json").write_text(json.dumps(facts, indent=1) + "\n")


if __name__ == "__main__":
    a2al.testing.run(lambda network: write(network, Path(sys.argv[1])), seed=1)
