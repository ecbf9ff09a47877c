"""A paid seller on a port, for killing: DATA_DIR PORT TOKEN PAY_TO FACILITATOR."""

import sys

import anyio

import a2al
from a2al.tasks import Job, Payments, Seller, Token
from tests.support.chain import CHAIN_ID
from tests.support.procs.messages import report
from tests.support.tasks_fixtures import ADMIN_TOKEN, on_a_port


async def main(folder, port, token, pay_to, facilitator):
    payments = Payments(
        token=Token(CHAIN_ID, token, "Test Coin", "1", 6), pay_to=pay_to, facilitator=facilitator
    )
    seller = Seller("Vendor", admin_token=ADMIN_TOKEN, payments=payments, daily_tasks=10_000)

    @seller.service("echo", price="0.01", concurrency=1, daily_slots=10_000)
    async def echo(job: Job, number: int, hang: bool = False) -> int:
        report("running", number)
        if hang and job.attempt == 1:
            await anyio.sleep_forever()
        return number

    async with (
        a2al.Node(folder, listen="127.0.0.1:0") as node,
        seller.open(await node.agent("vendor"), folder) as shop,
        on_a_port(shop, int(port)),
    ):
        report("ready", 0)
        await anyio.sleep_forever()


anyio.run(main, *sys.argv[1:])
