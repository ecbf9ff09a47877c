"""One DHT machine on a bench: tests hand it datagrams and the time, and read what it sends."""

from random import Random

import anyio

from a2al.core import Commit, Instant, Record, Send, Signer, decode_message
from a2al.core.addresses import parse_address
from a2al.core.dht import messages as m
from a2al.core.dht.node_dht import NodeDht

PUBLIC = ("198.51.100.1", 4121)


async def records_at(address, key, type):
    """What one running node holds."""
    query = m.encode_message(Signer.from_seed(bytes(32)).key, bytes(20), m.FindValue(key, type), 0)
    async with await anyio.create_connected_udp_socket(
        *parse_address(address), local_host="127.0.0.1"
    ) as udp:
        await udp.send(query)
        while (reply := decode_message(await udp.receive())).transaction != bytes(20):
            pass
    return reply.body.records


class Bench:
    def __init__(self, wall=1_800_000_000, node=None):
        self.random = Random(0)
        self.now = Instant(0.0, wall)
        self.node = node or self.signer()
        self.dht = NodeDht(self.node, self.random, self.now)
        self.asker = self.signer()
        self.others = []  # outputs that are not datagrams

    def signer(self):
        return Signer.from_seed(self.random.randbytes(32))

    def record(self, signer, type, payload, *, seq=1, age_s=0, ttl_s=3600):
        return Record.sign(
            signer, int(type), payload, seq=seq, timestamp=int(self.now.wall) - age_s, ttl_s=ttl_s
        )

    def sent(self):
        """Each message that the machine wants sent, with its address."""
        sends = []
        for output in self.dht.drain(self.now):
            if isinstance(send := output.reply if isinstance(output, Commit) else output, Send):
                assert len(send.datagram) <= 1200
                sends.append((decode_message(send.datagram), send.address))
            else:
                self.others.append(output)
        return sends

    def feed(self, datagram, source=PUBLIC):
        self.dht.handle_datagram(datagram, source, self.now)
        return self.sent()

    def tell(self, body, source=PUBLIC, *, signer=None, transaction=None, features=0):
        key, transaction = (signer or self.asker).key, transaction or self.random.randbytes(20)
        return self.feed(m.encode_message(key, transaction, body, features), source)

    def ask(self, body, source=PUBLIC, **options):
        """The body of the machine's reply, or None."""
        self.wait(0.05)
        replies = [
            message.body for message, _ in self.tell(body, source, **options) if m.answers(message.body, body)
        ]
        return replies[0] if replies else None

    def held(self, key, type=0):
        """Every record under a key, page by page."""
        records, after = [], b""
        while True:
            page = self.ask(m.FindValue(key, type, after=after), features=m.Features.PAGING)
            records += page.records
            if not (after := page.cursor):
                return records

    def befriend(self, signer, address):
        """Enter the routing table, by answering the machine's own ping. Return what it sends next."""
        sends = self.tell(m.Ping(signer.aid), address, signer=signer)
        [ping] = [message for message, _ in sends if isinstance(message.body, m.Ping)]
        return self.tell(
            m.Pong(signer.aid, ("198.51.100.9", 9)), address, signer=signer, transaction=ping.transaction
        )

    def wait(self, seconds, *, wall=0):
        self.now = Instant(self.now.mono + seconds, self.now.wall + wall)
        self.dht.handle_timeout(self.now)
        return self.sent()
