"""The networks that a data folder has been on, so that what it holds for one is not shown on another.

A private network is known by its key, and any other by its seeds. `node.network` is the number of the present
one, and each table of what is kept for others has a `network` column.
"""

import json
from collections.abc import Sequence
from sqlite3 import Connection

from attrs import frozen

from a2al.core.addresses import Address, format_address

NETWORKS_MAX = 64  # that have no key. A script whose seed has a new port each time makes one at each run
PRESENT = "(SELECT network FROM node)"
PRESENT_KEY = f"(SELECT key_id FROM networks WHERE number = {PRESENT})"


@frozen
class Network:
    """`key_id` is empty if it has no key. `port` is the one that the node last had there, or 0."""

    number: int
    key_id: bytes
    seeds: frozenset[str]
    port: int
    peers: tuple[Address, ...]

    @property
    def began_here(self) -> bool:
        """Whether this was its first node, which the others name as their seed wherever it goes."""
        return not self.key_id and not self.seeds

    def is_reached_by(self, seeds: Sequence[str], key_id: bytes) -> bool:
        if key_id or self.key_id:
            return key_id == self.key_id
        if self.began_here:
            return not seeds or any(format_address(peer) in seeds for peer in self.peers)
        return not self.seeds.isdisjoint(seeds)


@frozen
class Entered:
    """The present network, and the addresses of the peers that belong to the others."""

    network: Network
    former_peers: frozenset[Address]


def enter(db: Connection, seeds: Sequence[str], key_id: bytes) -> Entered:
    """Make the network of these seeds and this key the present one. Nothing is written if it is already."""
    known = _load(db)
    matching = [network for network in known if network.is_reached_by(seeds, key_id)]
    network = matching[0] if matching else _add(db, seeds, key_id, known[0] if known else None)
    if not known or network.number != known[0].number or network.seeds != set(seeds):
        db.execute(
            "UPDATE networks SET seeds = ?, visit = (SELECT max(visit) + 1 FROM networks) WHERE number = ?",
            [json.dumps(list(seeds)), network.number],
        )
        db.execute("UPDATE node SET network = ?", [network.number])
        _forget_oldest(db)
    if key_id:
        return Entered(network, frozenset())
    others = [one for one in known if one not in matching and not one.key_id and not one.began_here]
    former = {peer for one in others for peer in one.peers}
    return Entered(network, frozenset(former.difference(*(one.peers for one in matching))))


def save_port(db: Connection, port: int) -> None:
    db.execute(f"UPDATE networks SET port = ? WHERE number = {PRESENT}", [port])


def expire_others(db: Connection, wall: float) -> None:
    """The DHT sweeps only the records of the present network."""
    db.execute(f"DELETE FROM holdings WHERE network != {PRESENT} AND until < ?", [wall])


def _load(db: Connection) -> list[Network]:
    """The latest first, as are each one's peers."""
    networks = []
    query = "SELECT number, key_id, seeds, port FROM networks ORDER BY visit DESC"
    for number, key_id, seeds, port in db.execute(query).fetchall():
        peers = db.execute("SELECT host, port FROM peers WHERE network = ? ORDER BY rowid DESC", [number])
        networks.append(Network(number, key_id, frozenset(json.loads(seeds)), port, tuple(peers)))
    return networks


def _add(db: Connection, seeds: Sequence[str], key_id: bytes, last: Network | None) -> Network:
    """It gets another port than the last network's, whose nodes would otherwise find this one there."""
    port = last.port if last and (key_id or last.began_here) else 0
    number = db.execute(
        "INSERT INTO networks (key_id, seeds, port, visit) VALUES (?, '[]', ?, 0)", [key_id, port]
    ).lastrowid
    assert number is not None
    return Network(number, key_id, frozenset(seeds), port, ())


def _forget_oldest(db: Connection) -> None:
    """What was held for them stays until it expires."""
    oldest = "SELECT number FROM networks WHERE key_id = x'' ORDER BY visit DESC LIMIT -1 OFFSET ?"
    db.execute(f"DELETE FROM peers WHERE network IN ({oldest})", [NETWORKS_MAX])
    db.execute(f"DELETE FROM networks WHERE number IN ({oldest})", [NETWORKS_MAX])
