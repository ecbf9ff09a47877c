"""One stream on qh3's native core, with nothing around it but a socket: the most that we could reach.

There is no event loop, no gate, no credit for the stream and no client certificate.
"""

import json
import select
import socket
import ssl
import struct
import sys
import time
from itertools import groupby

import trustme
from qh3.quic.configuration import QuicConfiguration
from qh3.quic.connection import QuicConnection

from a2al.core.quic.engine.engine import CONNECTION_WINDOW_BYTES, DATAGRAM_BYTES, STREAM_WINDOW_BYTES
from benchmarks.rounds import figures_of, serving
from benchmarks.workload import BLOCK, BULK_BYTES

UDP_SEGMENT, UDP_GRO = 103, 104
SEGMENTS = 50


def configuration(**options):
    return QuicConfiguration(
        alpn_protocols=["bare"],
        max_data=CONNECTION_WINDOW_BYTES,
        max_stream_data=STREAM_WINDOW_BYTES,
        max_datagram_size=DATAGRAM_BYTES,
        probe_datagram_size=False,
        verify_mode=ssl.CERT_NONE,
        **options,
    )


def open_socket():
    port = socket.socket(type=socket.SOCK_DGRAM)
    for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
        port.setsockopt(socket.SOL_SOCKET, option, 4 * 2**20)
    port.bind(("127.0.0.1", 0))
    return port


def shake_hands(port, connection, peer):
    while True:
        for datagram, _ in connection.datagrams_to_send(time.monotonic()):
            port.sendto(datagram, peer)
        if connection._handshake_complete:
            port.setsockopt(socket.IPPROTO_UDP, UDP_GRO, 1)
            port.setblocking(False)
            return connection._core
        connection.receive_datagram(port.recv(2048), peer, time.monotonic())


def step(port, core, peer):
    """Send what there is, wait, and return the stream's new pieces."""
    now = time.monotonic()
    datagrams = [transmit[0] for transmit in iter(lambda: core.poll_transmit(now), None)]
    for size, equals in groupby(datagrams, len):
        run, segment = list(equals), [(socket.IPPROTO_UDP, UDP_SEGMENT, struct.pack("H", size))]
        for start in range(0, len(run), SEGMENTS):
            port.sendmsg([b"".join(run[start : start + SEGMENTS])], segment, 0, peer)
    due = core.get_timer()[1]
    select.select([port], [], [], max(0, due - time.monotonic()))
    now = time.monotonic()
    for _ in range(8):
        try:
            data, ancillary, _, _ = port.recvmsg(65_535, 32)
        except BlockingIOError:
            break
        size = int.from_bytes(ancillary[0][2], sys.byteorder) if ancillary else len(data)
        core.receive_gro_buffer(data, size, peer, now)
    if now >= due:
        core.handle_timer(now)
    return [event[2] for event in iter(core.next_event, None) if event[0] == "stream_data"]


def serve():
    settings, leaf = configuration(is_client=False), trustme.CA().issue_cert("bare")
    settings.load_cert_chain(leaf.cert_chain_pems[0].bytes(), leaf.private_key_pem.bytes())
    with open_socket() as port:
        print(port.getsockname()[1], flush=True)
        first, peer = port.recvfrom(2048)
        connection = QuicConnection(
            configuration=settings, original_destination_connection_id=first[6 : 6 + first[5]]
        )
        connection.receive_datagram(first, peer, time.monotonic())
        core = shake_hands(port, connection, peer)
        total = sum(len(getattr(event, "data", b"")) for event in iter(connection.next_event, None))
        while total < BULK_BYTES:
            total += sum(map(len, step(port, core, peer)))
        core.send_stream(0, b"!" if total == BULK_BYTES else b"?")
        while True:
            step(port, core, peer)


def call(peer):
    connection = QuicConnection(configuration=configuration(is_client=True))
    connection.connect(peer, time.monotonic())
    with open_socket() as port:
        core, left, start = shake_hands(port, connection, peer), BULK_BYTES, time.perf_counter()
        stream, piece = core.open_stream(False), BLOCK[: 2**18]
        while not (answer := step(port, core, peer)):
            while left and core.get_send_buffer_size(stream) < len(piece):
                core.send_stream(stream, piece)
                left -= len(piece)
    if answer != [b"!"]:
        raise RuntimeError("the sink did not get every byte")
    print(json.dumps({"mb_per_s": BULK_BYTES / 1e6 / (time.perf_counter() - start)}))


def one_round():
    with serving(__name__) as (_, [port]):
        return figures_of(__name__, port)


if __name__ == "__main__":
    call(("127.0.0.1", int(sys.argv[1]))) if sys.argv[1:] else serve()
