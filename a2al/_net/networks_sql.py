"""The networks that a data folder has been on, so that what it holds for one is not shown on another.

A private network is known by its key, and any other by its seeds. `node.network` is the number of the present
one, and each table of what is kept for others has a `network` column.
"""

import json
import math
from collections.abc import Sequence
from sqlite3 import Connection

from attrs import frozen

from a2al.core.addresses import Address, format_address
from a2al.core.dht.former_peers import FormerNetworks
from a2al.core.identity.aid import AID

NETWORKS_MAX = 64  # that have no key. A script whose seed has a new port each time makes one at each run
SEEDS_MAX = 64  # of one network
PRESENT = "(SELECT network FROM node)"
PRESENT_KEY = f"(SELECT key_id FROM networks WHERE number = {PRESENT})"

_NO_SEEDS = ""  # among the seeds of a network of which this was the first node


@frozen
class Network:
    """A network as the folder remembers it. `key_id` is empty if it has no key.

    `seeds` are all that it has been joined by, and `port` is the one that the node last had there, or 0.
    `peers` has the address of each, with its AID if that is known.
    """

    number: int
    key_id: bytes
    seeds: list[str]
    port: int
    left_at: float
    peers: dict[Address, AID | None]

    def is_reached_by(self, seeds: Sequence[str], key_id: bytes) -> bool:
        if key_id or self.key_id:
            return key_id == self.key_id
        # A first node has no seed to keep, so it may name any of those who have joined it.
        members = [format_address(peer) for peer in self.peers] if _NO_SEEDS in self.seeds else []
        return not {*self.seeds, *members}.isdisjoint(seeds or [_NO_SEEDS])


@frozen
class Entered:
    """The present network, and the others whose nodes could reach this one."""

    network: Network
    others: list[Network]

    def former(self, port: int) -> FormerNetworks:
        """What a node that listens on this port must keep out."""
        peers = {address: aid for other in self.others for address, aid in other.peers.items()}
        left_port_at = [other.left_at for other in self.others if other.peers and other.port == port]
        return FormerNetworks(
            frozenset(peers).difference(self.network.peers),
            frozenset(aid for aid in peers.values() if aid).difference(self.network.peers.values()),
            max(left_port_at, default=-math.inf),
        )


def enter(db: Connection, seeds: Sequence[str], key_id: bytes, wall: float) -> Entered:
    """Make the network of these seeds and this key the present one. Nothing is written if it is already."""
    known = _load(db)
    last = known[0] if known else None
    network = next((one for one in known if one.is_reached_by(seeds, key_id)), None) or _add(db, key_id, last)
    if network != last:
        db.execute(f"UPDATE networks SET left_at = ? WHERE number = {PRESENT}", [wall])
        visit = "UPDATE networks SET visit = (SELECT max(visit) + 1 FROM networks) WHERE number = ?"
        db.execute(visit, [network.number])
        db.execute("UPDATE node SET network = ?", [network.number])
        _forget_oldest(db)
    if not set(network.seeds).issuperset(given := list(seeds) or [_NO_SEEDS]):
        all_seeds = [*given, *(seed for seed in network.seeds if seed not in given)][:SEEDS_MAX]
        db.execute(f"UPDATE networks SET seeds = ? WHERE number = {PRESENT}", [json.dumps(all_seeds)])
    others = [one for one in _load(db) if not (key_id or one.key_id or one.is_reached_by(seeds, key_id))]
    return Entered(network, others)


def save_port(db: Connection, port: int) -> None:
    db.execute(f"UPDATE networks SET port = ? WHERE number = {PRESENT}", [port])


def expire_others(db: Connection, wall: float) -> None:
    """The DHT sweeps only the records of the present network."""
    db.execute(f"DELETE FROM holdings WHERE network != {PRESENT} AND until < ?", [wall])


def _load(db: Connection) -> list[Network]:
    """The latest first, as are each one's peers."""
    networks = []
    query = "SELECT number, key_id, seeds, port, left_at FROM networks ORDER BY visit DESC"
    for number, key_id, seeds, port, left_at in db.execute(query).fetchall():
        rows = db.execute("SELECT host, port, aid FROM peers WHERE network = ? ORDER BY rowid DESC", [number])
        peers = {(host, peers_port): AID(aid) if aid else None for host, peers_port, aid in rows}
        networks.append(Network(number, key_id, json.loads(seeds), port, left_at, peers))
    return networks


def _add(db: Connection, key_id: bytes, last: Network | None) -> Network:
    """It gets another port than the last network's, if the nodes of that could otherwise find it there."""
    port = last.port if last and (key_id or not last.peers) else 0
    query = "INSERT INTO networks (key_id, seeds, port, visit, left_at) VALUES (?, '[]', ?, 0, 0)"
    number = db.execute(query, [key_id, port]).lastrowid
    assert number is not None
    return Network(number, key_id, [], port, 0, {})


def _forget_oldest(db: Connection) -> None:
    """What was held for them stays until it expires."""
    oldest = "SELECT number FROM networks WHERE key_id = x'' ORDER BY visit DESC LIMIT -1 OFFSET ?"
    db.execute(f"DELETE FROM peers WHERE network IN ({oldest})", [NETWORKS_MAX])
    db.execute(f"DELETE FROM networks WHERE number IN ({oldest})", [NETWORKS_MAX])
