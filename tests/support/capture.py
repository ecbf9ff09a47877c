"""A packet capture on every interface of some hosts of the NAT lab."""

import select
import socket
import threading
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

_EVERY_PROTOCOL, _IPV4, _ARP = 3, 0x0800, 0x0806


class Packet(NamedTuple):
    destination: str
    protocol: str
    port: int
    payload: bytes = b""


@contextmanager
def capture(*hosts):
    """Yield a list, which at the end of the block has every packet but ARP's that the hosts sent."""

    def listen():
        while (ready := select.select(taps, [], [], 0.05)[0]) or not ended.is_set():
            for tap in ready:
                data, (_, ethertype, direction, *_) = tap.recvfrom(65_535)
                if direction == socket.PACKET_OUTGOING and ethertype != _ARP:
                    packets.append(_read(data) if ethertype == _IPV4 else Packet("", hex(ethertype), 0))

    packets, taps, ended = [], [], threading.Event()
    with ExitStack() as stack:
        for host in hosts:
            with host.inside():
                tap = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(_EVERY_PROTOCOL))
            taps.append(stack.enter_context(tap))
        (thread := threading.Thread(target=listen)).start()
        stack.callback(thread.join)
        stack.callback(ended.set)
        yield packets


def _read(packet):
    start, protocol = 4 * (packet[0] & 15), {6: "tcp", 17: "udp"}.get(packet[9], str(packet[9]))
    port = int.from_bytes(packet[start + 2 : start + 4])
    header_bytes = 4 * (packet[start + 12] >> 4) if protocol == "tcp" else 8
    return Packet(socket.inet_ntoa(packet[16:20]), protocol, port, packet[start + header_bytes :])
