"""The core alone, with no I/O. Both ends run in this process, so each figure pays for both."""

import time
from random import Random

from a2al.core.dht.messages import FindNode, decode_message, encode_message
from a2al.core.dht.payloads import encode_location
from a2al.core.dht.records import Record, RecordType, RecordVerifier
from a2al.core.identity.aid import node_id
from a2al.core.identity.delegation import DelegationVerifier
from a2al.core.identity.keys import Signer
from a2al.core.quic.events import StreamOpened, StreamReady
from benchmarks.workload import BLOCK, BODY, CALLERS
from tests.support.link import Link

LOOP_S = 0.5


def rate(step):
    """The sum of what `step` returns, for each second of CPU."""
    total, start = 0, time.process_time()
    while (spent := time.process_time() - start) < LOOP_S:
        total += step()
    return total / spent


def one_round():
    random, link = Random(0), Link()
    signer, verifier = Signer.from_seed(random.randbytes(32)), RecordVerifier(DelegationVerifier())
    payload, connection = encode_location([("192.0.2.1", 4121)]), link.connect()

    def message():
        decode_message(encode_message(signer.key, random.randbytes(20), FindNode(random.randbytes(32))))
        return 1

    def record():
        signed = Record.sign(
            signer, RecordType.ENDPOINT, payload, seq=random.getrandbits(60), timestamp=0, ttl_s=9
        )
        verifier.verify(node_id(signer.aid), Record.decode(signed.encode()), 0)
        return 1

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
            for event in link.step():
                if isinstance(event, StreamOpened | StreamReady) and not event.stream.closed:
                    event.stream.read()
                    if event.stream.ended:
                        if event.stream not in waiting:
                            event.stream.write(BODY)
                        waiting.discard(event.stream)
                        event.stream.close()
        return count

    bulk = BLOCK * 32
    return {
        "Request streams": rate(lambda: exchange(BODY, CALLERS)),
        "MB on one stream": rate(lambda: exchange(bulk, 1) * len(bulk) / 1e6),
        "Mutually verified connections": rate(handshake),
        "DHT messages signed and verified": rate(message),
        "Records signed and verified": rate(record),
    }
