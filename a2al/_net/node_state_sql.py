"""The SQL of what a node remembers between runs: its key, its networks, its peers, and the records it holds.

A data folder may have been on several networks, and what it holds for one must not be shown on another. A
private network is known by its key, and any other by its seeds. `node.network` is the number of the present
one, and each table of what is kept for others has a `network` column.
"""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from sqlite3 import Connection

from attrs import frozen

from a2al.core.addresses import Address, Scope, format_address
from a2al.core.dht.messages import NodeContact
from a2al.core.dht.outputs import StoredRecord
from a2al.core.dht.records import Record, VerifiedRecord
from a2al.core.dht.responder import FormerNetworks
from a2al.core.identity.aid import AID
from a2al.core.identity.delegation import AIDS_REMEMBERED, Delegation, read_proof
from a2al.core.identity.keys import Signer

NETWORKS_MAX = 64  # that have no key. A script whose seed has a new port each time makes one at each run
SEEDS_MAX = 64  # of one network
PEERS_MAX = 64  # of one network

# SQL expressions for the present network's number, and for the id of its key.
PRESENT = "(SELECT network FROM node)"
PRESENT_KEY = f"(SELECT key_id FROM networks WHERE number = {PRESENT})"

_NO_SEEDS = ""  # among the seeds of a network of which this was the first node


@frozen
class SavedNetwork:
    """A network as the data folder remembers it."""

    number: int
    key_id: bytes  # empty if it has no key
    seeds: list[str]  # all that it has been joined by
    port: int  # that the node last had there, or 0
    left_at: float
    peers: dict[Address, AID | None]  # the latest first, each with its AID if that is known

    def is_reached_by(self, seeds: Sequence[str], key_id: bytes) -> bool:
        """Whether a node with these seeds and this key would be on this network."""
        if key_id or self.key_id:
            return key_id == self.key_id
        # A first node has no seed to keep, so it may name any of those who have joined it.
        members = [format_address(peer) for peer in self.peers] if _NO_SEEDS in self.seeds else []
        return not {*self.seeds, *members}.isdisjoint(seeds or [_NO_SEEDS])


@frozen
class NodeState:
    """What a node starts from. `other_networks` are those whose nodes could reach this one."""

    node: Signer
    network: SavedNetwork
    other_networks: list[SavedNetwork]
    holdings: list[StoredRecord]
    latest_proofs: list[tuple[AID, int]]

    def former(self, port: int) -> FormerNetworks:
        """Give the peers that a node that listens on this port must not answer."""
        others = self.other_networks
        peers = {address: aid for other in others for address, aid in other.peers.items()}
        left_port_at = [other.left_at for other in others if other.peers and other.port == port]
        return FormerNetworks(
            addresses=frozenset(peers).difference(self.network.peers),
            aids=frozenset(aid for aid in peers.values() if aid).difference(self.network.peers.values()),
            left_port_at=max(left_port_at, default=-math.inf),
        )


def load(db: Connection, fresh_seed: bytes, bootstrap: list[str], key_id: bytes, wall: float) -> NodeState:
    """Enter the network of these seeds and this key, and read what is remembered of it.

    `fresh_seed` becomes the node's key if it has none yet.
    """
    db.execute("INSERT OR IGNORE INTO node (id, seed) VALUES (1, ?)", [fresh_seed])
    network = _enter_network(db, bootstrap, key_id, wall)
    others = []
    if not key_id:  # a key keeps networks apart by itself
        keyless = [one for one in _load_networks(db) if not one.key_id]
        others = [one for one in keyless if not one.is_reached_by(bootstrap, key_id)]
    [seed] = db.execute("SELECT seed FROM node").fetchone()
    proofs = db.execute("SELECT aid, issued_at FROM latest_proofs ORDER BY rowid")
    latest_proofs = [(AID(aid), issued_at) for aid, issued_at in proofs]
    return NodeState(Signer.from_seed(seed), network, others, _load_holdings(db), latest_proofs)


def save_port(db: Connection, port: int) -> None:
    db.execute(f"UPDATE networks SET port = ? WHERE number = {PRESENT}", [port])


def expire_other_networks(db: Connection, wall: float) -> None:
    """Delete the expired records of other networks, since the DHT sweeps only those of the present one."""
    db.execute(f"DELETE FROM holdings WHERE network != {PRESENT} AND until < ?", [wall])


def save_peers(db: Connection, peers: Iterable[NodeContact]) -> None:
    rows = [(*peer.address, bytes(peer.aid)) for peer in peers]
    db.executemany(f"INSERT OR REPLACE INTO peers VALUES (?, ?, {PRESENT}, ?)", rows)
    _keep_latest(db, "peers", PEERS_MAX, f"network = {PRESENT}")


def save_holdings(db: Connection, changes: Mapping[tuple[bytes, bytes], StoredRecord | None]) -> None:
    """Save changes to the held records, which are given by key and slot. None deletes one."""
    for (key, slot), held in changes.items():
        if held is None:
            db.execute(
                f"DELETE FROM holdings WHERE key = ? AND slot = ? AND network = {PRESENT}", [key, slot]
            )
        else:
            row = [key, slot, held.verified.record.encode(), held.source_scope, held.origin, held.until]
            db.execute(f"INSERT OR REPLACE INTO holdings VALUES (?, ?, ?, ?, ?, ?, {PRESENT})", row)


def save_latest_proofs(db: Connection, issued: Mapping[AID, int]) -> None:
    """Save the date of each of these AIDs' latest proof."""
    if issued:
        rows = [(bytes(aid), issued_at) for aid, issued_at in issued.items()]
        db.executemany("INSERT OR REPLACE INTO latest_proofs VALUES (?, ?)", rows)
        _keep_latest(db, "latest_proofs", AIDS_REMEMBERED)


def _keep_latest(db: Connection, table: str, count: int, among: str = "TRUE") -> None:
    cut = f"SELECT rowid FROM {table} WHERE {among} ORDER BY rowid DESC LIMIT 1 OFFSET ?"
    db.execute(f"DELETE FROM {table} WHERE {among} AND rowid <= ({cut})", [count])


def _load_holdings(db: Connection) -> list[StoredRecord]:
    """Read the held records, skipping any that is damaged: it is only a copy, which its author renews."""
    holdings = []
    columns = "key, record, informant, origin, until"  # `informant` has the source's scope
    rows = db.execute(f"SELECT {columns} FROM holdings WHERE network = {PRESENT} ORDER BY rowid")
    for key, encoded, source_scope, origin, until in rows:
        with suppress(ValueError, TypeError):
            record = Record.decode(encoded)  # it was verified before it was saved
            if record.proof:
                delegation = read_proof(record.proof)
            else:
                delegation = Delegation(record.aid, record.signing_key, issued_at=0)
            verified = VerifiedRecord(key, record, delegation)
            holdings.append(StoredRecord(verified, Scope(source_scope), origin, until))
    return holdings


def _enter_network(db: Connection, seeds: Sequence[str], key_id: bytes, wall: float) -> SavedNetwork:
    """Make the network of these seeds and this key the present one. Nothing is written if it is already."""
    known = _load_networks(db)
    last = known[0] if known else None
    network = next((one for one in known if one.is_reached_by(seeds, key_id)), None)
    if network is None:
        network = _add_network(db, key_id, last)
    if network != last:
        db.execute(f"UPDATE networks SET left_at = ? WHERE number = {PRESENT}", [wall])
        visit = "UPDATE networks SET visit = (SELECT max(visit) + 1 FROM networks) WHERE number = ?"
        db.execute(visit, [network.number])
        db.execute("UPDATE node SET network = ?", [network.number])
        _forget_oldest_networks(db)
    given = list(seeds) or [_NO_SEEDS]
    if not set(network.seeds).issuperset(given):
        all_seeds = [*given, *(seed for seed in network.seeds if seed not in given)][:SEEDS_MAX]
        db.execute(f"UPDATE networks SET seeds = ? WHERE number = {PRESENT}", [json.dumps(all_seeds)])
    return network


def _load_networks(db: Connection) -> list[SavedNetwork]:
    """Read the networks, the latest to be visited first."""
    networks = []
    query = "SELECT number, key_id, seeds, port, left_at FROM networks ORDER BY visit DESC"
    for number, key_id, seeds, port, left_at in db.execute(query).fetchall():
        rows = db.execute("SELECT host, port, aid FROM peers WHERE network = ? ORDER BY rowid DESC", [number])
        peers = {(host, peers_port): AID(aid) if aid else None for host, peers_port, aid in rows}
        networks.append(SavedNetwork(number, key_id, json.loads(seeds), port, left_at, peers))
    return networks


def _add_network(db: Connection, key_id: bytes, last: SavedNetwork | None) -> SavedNetwork:
    """Add a network. It gets another port than the last one's, if that one's nodes could find it there."""
    port = last.port if last and (key_id or not last.peers) else 0
    query = "INSERT INTO networks (key_id, seeds, port, visit, left_at) VALUES (?, '[]', ?, 0, 0)"
    number = db.execute(query, [key_id, port]).lastrowid
    assert number is not None
    return SavedNetwork(number, key_id, seeds=[], port=port, left_at=0, peers={})


def _forget_oldest_networks(db: Connection) -> None:
    """Forget the keyless networks beyond the limit. What was held for them stays until it expires."""
    oldest = "SELECT number FROM networks WHERE key_id = x'' ORDER BY visit DESC LIMIT -1 OFFSET ?"
    db.execute(f"DELETE FROM peers WHERE network IN ({oldest})", [NETWORKS_MAX])
    db.execute(f"DELETE FROM networks WHERE number IN ({oldest})", [NETWORKS_MAX])
