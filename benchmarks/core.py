"""The core alone, with no I/O. Both ends run in this process, so each figure pays for both.

It uses public names only, so each figure is one that a user's own driver can reach.
"""

import time
from random import Random

from a2al import ObjectRef
from a2al.core import DelegationVerifier, Instant, Signer, dht, node_id, quic
from a2al.core.objects import ObjectDownload, ObjectHasher
from a2al.core.rooms import MemoryReplica, RoomSync
from benchmarks.workload import BLOCK, BODY, CALLERS

LOOP_S = 0.5
START = Instant(mono=0.0, wall=1.8e9)
CLIENT, SERVER = ("192.0.2.1", 1), ("192.0.2.2", 2)
DELAY_S = 0.01  # one way, in simulated time
DHT_NODES = 16
ROOM_ENTRIES = 250
BULK_BLOCKS = 32
PIECE_BYTES = 65_536


def rate(step):
    """The sum of what `step` returns, for each second of CPU."""
    total, start = 0, time.process_time()
    while (spent := time.process_time() - start) < LOOP_S:
        total += step()
    return total / spent


def new_signer(random):
    return Signer.from_seed(random.randbytes(32))


def later(now, seconds):
    return Instant(now.mono + seconds, now.wall + seconds)


class QuicLink:
    """Two QUIC endpoints on a simulated link that loses nothing."""

    def __init__(self, random):
        self.client = new_signer(random)
        self.server = new_signer(random)
        self.endpoints = {CLIENT: quic.QuicEndpoint(self.client), SERVER: quic.QuicEndpoint(self.server)}
        self.now = START
        self.in_flight = []

    def connect(self):
        connection = self.endpoints[CLIENT].dial(self.client.aid, self.server.aid, SERVER, self.now)
        while not connection.is_free:
            assert not connection.failure
            self.step()
        return connection

    def step(self):
        """Drain both ends, after a delay if neither has work, and return their events."""
        if not any(endpoint.has_work for endpoint in self.endpoints.values()):
            self.deliver()
        events = []
        for address, endpoint in self.endpoints.items():
            for output in endpoint.drain(self.now):
                if isinstance(output, quic.Transmit):
                    self.in_flight.append((address, output))
                elif isinstance(output, quic.Greeted):
                    output.connection.welcome()
                else:
                    events.append(output)
        return events

    def deliver(self):
        self.now = later(self.now, DELAY_S)
        for source, transmit in self.in_flight:
            self.endpoints[transmit.address].handle_datagrams(transmit.datagrams, source, self.now)
        self.in_flight.clear()
        for endpoint in self.endpoints.values():
            endpoint.handle_timeout(self.now)


class DhtNetwork:
    """DHT nodes that have joined the first of them, and that get each other's datagrams at once."""

    def __init__(self, random):
        self.now = START
        self.signers = {(f"192.0.2.{number}", 4121): new_signer(random) for number in range(1, DHT_NODES + 1)}
        self.addresses = list(self.signers)
        self.nodes = {
            address: dht.Dht(signer, random, self.now, announce=[address])
            for address, signer in self.signers.items()
        }
        for address in self.addresses[1:]:
            self.nodes[address].join(self.now)
            self.settle(address)

    def settle(self, first):
        """Drain one node, and each that it leads to, until all are quiet. Return their events."""
        events, due = [], [first]
        while due:
            here = due.pop(0)
            for output in self.nodes[here].drain(self.now):
                match output:
                    case dht.Send(there, _, datagram) | dht.Commit(reply=dht.Send(there, _, datagram)):
                        self.nodes[there].handle_datagram(datagram, here, self.now)
                        due.append(there)
                    case dht.SeedsWanted():
                        self.nodes[here].handle_seeds(self.addresses[:1], [], self.now)
                        due.append(here)
                    case _:
                        events.append(output)
        return events


def measure_quic(random):
    link = QuicLink(random)
    connection = link.connect()

    def handshake():
        link.connect().close("done")
        return 1

    def exchange(request, count):
        """Send the request on this many streams at once, and wait for each one's short answer."""
        while not connection.is_free:
            link.step()
        waiting = {connection.open_stream() for _ in range(count)}
        for stream in waiting:
            stream.write(request)
            stream.finish()
        while waiting:
            assert not connection.failure
            for event in link.step():
                if isinstance(event, quic.StreamOpened | quic.StreamReady) and not event.stream.closed:
                    event.stream.read()
                    if event.stream.ended:
                        if event.stream not in waiting:
                            event.stream.write(BODY)
                        waiting.discard(event.stream)
                        event.stream.close()
        return count

    bulk = BLOCK * BULK_BLOCKS
    return {
        "Request streams": rate(lambda: exchange(BODY, CALLERS)),
        "MB on one stream": rate(lambda: exchange(bulk, 1) * len(bulk) / 1e6),
        "Mutually verified connections": rate(handshake),
    }


def measure_dht(random):
    network = DhtNetwork(random)
    author = network.addresses[0]
    signer = network.signers[author]
    network.nodes[author].host(signer, network.now)
    network.settle(author)
    payload = dht.encode_location([author])
    authority = DelegationVerifier()

    def message():
        body = dht.FindNode(random.randbytes(32))
        dht.decode_message(dht.encode_message(signer.key, random.randbytes(20), body))
        return 1

    def record():
        signed = dht.Record.sign(
            signer, dht.RecordType.ENDPOINT, payload, seq=random.getrandbits(60), timestamp=0, ttl_s=9
        )
        dht.verify_record(node_id(signer.aid), dht.Record.decode(signed.encode()), 0, authority)
        return 1

    def search():
        network.now = later(network.now, 0.1)  # or the nodes' rate limits would be reached
        searcher = random.choice(network.addresses[1:])
        network.nodes[searcher].search(node_id(signer.aid), dht.RecordType.ENDPOINT, network.now)
        [ended] = [event for event in network.settle(searcher) if isinstance(event, dht.SearchEnded)]
        assert ended.sightings
        return 1

    return {
        "DHT messages signed and verified": rate(message),
        "Records signed and verified": rate(record),
        f"Searches among {DHT_NODES} DHT nodes": rate(search),
    }


def measure_rooms(random):
    writer = new_signer(random)
    reader = new_signer(random)

    def write_room():
        replica = MemoryReplica.create(writer, "Benchmark", random, START)
        for _ in range(ROOM_ENTRIES):
            replica.append(BODY, START)
        return replica

    full = write_room()
    last = full.invite(reader.aid, START)

    def sign():
        write_room()
        return ROOM_ENTRIES

    def sync():
        empty = MemoryReplica(full.link, reader)
        dialler = RoomSync(empty, writer.aid)
        acceptor = RoomSync(full, reader.aid, dialled=False)
        while not (dialler.is_synced and acceptor.is_synced):
            for sender, receiver in (dialler, acceptor), (acceptor, dialler):
                for write in sender.drain(START):
                    receiver.handle_data(write.data, START, ended=write.fin)
        assert [entry.id for entry in empty.entries(after=last.seq - 1)] == [last.id]
        return ROOM_ENTRIES

    return {"Room entries signed": rate(sign), "Room entries synced and verified": rate(sync)}


def measure_objects():
    content = BLOCK * BULK_BLOCKS
    ref = ObjectRef(ObjectHasher(content).id)
    head = quic.ADMISSION_ALLOWED + b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % len(content)
    pieces = [content[start : start + PIECE_BYTES] for start in range(0, len(content), PIECE_BYTES)]

    def hash_content():
        hasher = ObjectHasher()
        for piece in pieces:
            hasher.update(piece)
        assert hasher.id == ref.id
        return len(content) / 1e6

    def verify():
        download = ObjectDownload(ref)
        download.feed(head)
        for piece in pieces:
            download.feed(piece)
        assert download.is_verified
        return len(content) / 1e6

    return {"MB of an object hashed": rate(hash_content), "MB of a download verified": rate(verify)}


def one_round():
    random = Random(0)
    return measure_quic(random) | measure_dht(random) | measure_rooms(random) | measure_objects()
