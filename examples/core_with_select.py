"""Drive the core with one UDP socket and `select`, and talk to a real node.

The program finds an agent in the DHT, dials it, calls its service, syncs a room and fetches a file. `Driver`
does all the I/O, and knows nothing of those tasks. Each task is a function that gives the machines a command
and waits for the result. The real node is at the end of the file, and runs on a thread of its own.
"""

import logging
import select
import socket
import time
from collections import deque
from random import SystemRandom

import h11

from a2al import blocking
from a2al.core import Instant, Signer, node_id
from a2al.core.dht import Commit, Dht, Joined, RecordType, SearchEnded, SeedsWanted, Send
from a2al.core.objects import ObjectDownload
from a2al.core.quic import (
    AdmissionRequest,
    Closed,
    QuicEndpoint,
    StreamReady,
    StreamsAvailable,
    Transmit,
    Welcomed,
    is_quic,
    read_admission_result,
)
from a2al.core.rooms import MemoryReplica, RoomLink, RoomSync

TIMEOUT_S = 30.0


def now():
    return Instant(mono=time.monotonic(), wall=time.time())


class Driver:
    """Joins the two machines that share a port, the DHT and QUIC, to a socket and to the clock."""

    def __init__(self, udp, signer, seed):
        self.udp = udp
        self.signer = signer
        self.seed = seed
        self.dht = Dht(signer, SystemRandom(), now())
        self.quic = QuicEndpoint(signer)
        self.events = deque()

    def wait_for(self, *kinds):
        """The loop. Run the machines until they report an event of one of these kinds, and return it."""
        give_up_at = time.monotonic() + TIMEOUT_S
        while time.monotonic() < give_up_at:
            self.drain()
            while self.events:
                event = self.events.popleft()
                if isinstance(event, kinds):
                    return event
            self.feed(give_up_at)
        raise TimeoutError(f"None of {kinds} came in {TIMEOUT_S} s.")

    def drain(self):
        """Carry out the machines' outputs until there are no more, since one may lead to another."""
        while (outputs := self.dht.drain(now()) + self.quic.drain(now())) or self.quic.has_work:
            for output in outputs:
                self.carry_out(output)

    def carry_out(self, output):
        match output:
            case Send(address, _, datagram):
                self.udp.sendto(datagram, address)
            case Transmit(datagrams, address):
                for datagram in datagrams:
                    self.udp.sendto(datagram, address)
            case Commit(reply=Send() as reply):  # a driver with a disk would save the record first
                self.carry_out(reply)
            case SeedsWanted():
                self.dht.handle_seeds([self.seed], [], now())
            case _:
                self.events.append(output)

    def feed(self, give_up_at):
        """Sleep until a datagram or a deadline comes, and tell the machines."""
        deadlines = [give_up_at, self.dht.deadline, self.quic.deadline]
        wake_at = min(deadline for deadline in deadlines if deadline is not None)
        readable, _, _ = select.select([self.udp], [], [], max(0, wake_at - time.monotonic()))
        if readable:
            datagram, source = self.udp.recvfrom(65536)
            if is_quic(datagram):
                self.quic.handle_datagrams([datagram], source, now())
            else:
                self.dht.handle_datagram(datagram, source, now())
        self.dht.handle_timeout(now())  # it does no harm to call these early
        self.quic.handle_timeout(now())


def find(driver, aid):
    """Look an agent up in the DHT, and return the first address in its signed record."""
    driver.dht.search(node_id(aid), RecordType.ENDPOINT, now())
    for found in driver.wait_for(SearchEnded).sightings:
        for address in found.addresses():
            return address
    raise LookupError(f"{aid} has published no address.")


def dial(driver, aid, address):
    """Connect to an agent. The handshake fails unless whoever answers has that AID's key."""
    connection = driver.quic.dial(driver.signer.aid, aid, address, now())
    driver.wait_for(Welcomed, Closed)
    if connection.failure:
        raise ConnectionError(connection.failure)
    return connection


def open_stream(driver, connection):
    while not connection.is_free:
        if connection.failure:
            raise ConnectionError(connection.failure)
        driver.wait_for(StreamsAvailable, Closed)
    return connection.open_stream()


def receive(driver, stream):
    """Wait for a stream's next bytes. They are empty only if it has ended."""
    while not stream.readable:
        driver.wait_for(StreamReady, Closed)
    data = stream.read()
    if stream.read_fault and not data:
        raise ConnectionError(stream.read_fault.reason)
    return data


def ask_admission(driver, stream):
    """Ask to be let in to the agent's service. What follows on the stream is the service's own protocol."""
    stream.write(AdmissionRequest().encode())
    data = b""
    while (result := read_admission_result(data, stream.ended)) is None:
        data += receive(driver, stream)
    is_allowed, size = result
    if not is_allowed:
        raise PermissionError("The agent does not let us in.")
    stream.put_back(data[size:])


def http_get(driver, connection, path):
    """Call the agent's service, and return the status and the body. h11 does no I/O either."""
    stream = open_stream(driver, connection)
    ask_admission(driver, stream)
    http = h11.Connection(h11.CLIENT)
    stream.write(http.send(h11.Request(method="GET", target=path, headers=[("Host", "agent")])))
    stream.write(http.send(h11.EndOfMessage()))
    body = b""
    while True:
        match http.next_event():
            case h11.NEED_DATA:
                http.receive_data(receive(driver, stream))
            case h11.Response() as response:
                status = response.status_code
            case h11.Data(data=data):
                body += data
            case h11.EndOfMessage():
                stream.close()
                return status, body


def sync_room(driver, connection, replica):
    """Exchange entries with the agent, until each has all that the other had."""
    stream = open_stream(driver, connection)
    sync = RoomSync(replica, connection.peer.aid)
    while True:
        for write in sync.drain(now()):
            stream.write(write.data)
            if write.fin:
                stream.finish()
        if sync.is_synced or sync.is_over:
            stream.close()
            return
        data = receive(driver, stream)
        sync.handle_data(data, now(), ended=stream.ended)


def fetch_object(driver, connection, ref):
    """Download an object. `feed` raises if the bytes do not have the hash that is the object's id."""
    stream = open_stream(driver, connection)
    download = ObjectDownload(ref)
    stream.write(download.request)
    stream.finish()
    content = bytearray()
    while not download.is_verified:
        data = receive(driver, stream)
        content += download.feed(data, ended=stream.ended)
    stream.close()
    return content


def run_tasks(driver, aid, link):
    """Do each task in turn, knowing only a seed's address, the agent's AID and the room's link."""
    driver.dht.join(now())
    driver.wait_for(Joined)
    address = find(driver, aid)
    print("found the agent at", address)

    connection = dial(driver, aid, address)
    status, body = http_get(driver, connection, "/")
    print("its service says:", status, body.decode())

    replica = MemoryReplica(RoomLink.parse(link), driver.signer)
    sync_room(driver, connection, replica)
    entry = replica.entries()[-1]
    print(f"its room {replica.title!r} says: {entry.text}")

    content = fetch_object(driver, connection, entry.file)
    print(f"{entry.file.name} is verified: {len(content)} bytes")

    replica.append(b"Got it, thanks", now())
    sync_room(driver, connection, replica)

    driver.quic.close("done")
    driver.drain()  # or the agent would not hear of it


# The rest is the other side: an ordinary node, with a service, a room and a file.


def greeter(environ, start_response):
    start_response("200 OK", [("Content-Type", "text/plain")])
    return [f"Hello, {blocking.caller(environ)}".encode()]


def main():
    # An invitation comes with a note, which our driver does not take. The node would warn of that.
    logging.getLogger("a2al").setLevel(logging.ERROR)
    signer = Signer.from_seed(SystemRandom().randbytes(32))
    with blocking.Node(listen="127.0.0.1:0") as node, socket.socket(type=socket.SOCK_DGRAM) as udp:
        bob = node.agent("bob")
        bob.access.allow(signer.aid)
        bob.serve(greeter)
        room = bob.rooms.create("Plans")
        room.invite(signer.aid)
        room.append("Here is the plan", file=bob.objects.put(b"step\n" * 20_000, name="plan.txt"))

        udp.bind(("127.0.0.1", 0))
        host, port = node.address.split(":")
        run_tasks(Driver(udp, signer, seed=(host, int(port))), bob.aid, room.link)

        [entry] = room.read(author=signer.aid)
        print("the node has our entry:", entry.text)


if __name__ == "__main__":
    main()
