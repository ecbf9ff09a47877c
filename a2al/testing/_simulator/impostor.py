"""A node that dials as other agents, with their true proofs and a key of its own."""

from collections.abc import Sequence
from random import Random

import anyio
from attrs import evolve

from a2al import A2ALError
from a2al.core.identity.keys import Signer
from a2al.testing._network import Network
from a2al.testing._simulator.host import Host
from a2al.testing._simulator.ledger import Ledger, require


async def keep_pretending(network: Network, hosts: Sequence[Host], ledger: Ledger, random: Random) -> None:
    key = Signer.from_seed(random.randbytes(32)).key
    async with network.node(nat="full-cone") as node:
        services = node._services
        while True:
            await anyio.sleep(20 * random.random())
            victim, target = random.sample(hosts, 2)
            services.quic.machine.host(evolve((await victim.up()).identity.signer, key=key))
            try:
                await services.delivery_network.dialler.dial(victim.aid, target.aid)
                require(False, "an agent took a connection from a key that its proof does not name")
            except A2ALError as error:
                ledger.counts["impostors"] += "names another key" in str(error)
            services.quic.machine.unhost(victim.aid)
