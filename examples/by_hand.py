"""Drive the protocol with no event loop: one node finds another in the DHT, and says hello over QUIC."""

from random import Random

from a2al import core

random = Random(0)  # a real node needs SystemRandom
now = core.Instant(mono=0.0, wall=1_800_000_000.0)
A, B = ("192.0.2.1", 4121), ("192.0.2.2", 4121)
signers = {address: core.Signer.from_seed(random.randbytes(32)) for address in (A, B)}
dhts = {address: core.Dht(signer, random, now, announce=[address]) for address, signer in signers.items()}
quics = {address: core.QuicEndpoint(signer) for address, signer in signers.items()}


def carry_out(here, output):
    match output:
        case core.Send(there, _, datagram) | core.Commit(reply=core.Send(there, _, datagram)):
            dhts[there].handle_datagram(datagram, here, now)
        case core.Transmit(datagrams, there):
            quics[there].handle_datagrams(datagrams, here, now)
        case core.SeedsWanted():
            dhts[here].handle_seeds([B], [], now)
        case core.SearchEnded(sightings=[found]):
            [address] = found.addresses()
            print("found B at", address)
            quics[A].dial(signers[A].aid, signers[B].aid, address, now)
        case core.Greeted(connection):
            connection.welcome()
        case core.Welcomed(connection):
            connection.open_stream().write(b"hello")
        case core.StreamOpened(connection, stream):
            print(stream.read(), "from A:", connection.peer.aid == signers[A].aid)


def settle():
    """Nothing is lost here, so no timer is needed. A real driver calls `handle_timeout` at `deadline`."""
    while outputs := [(at, output) for at in (A, B) for output in dhts[at].drain(now) + quics[at].drain(now)]:
        for at, output in outputs:
            carry_out(at, output)


dhts[B].host(signers[B], now)
dhts[A].join(now)
settle()
dhts[A].search(core.node_id(signers[B].aid), core.RecordType.ENDPOINT, now)
settle()
