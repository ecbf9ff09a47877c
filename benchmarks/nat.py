"""Every pair of NAT kinds in real namespaces, and how long a conversation stops when an address changes."""

import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

from tests.support.internet import PASSWORD, USER, Away, befriend, coturn, network_of, wait_until
from tests.support.natlab import KINDS, NatLab
from tests.support.reference import Refused

HUB_PATIENCE_S = 8  # a2ald looks for hubs every five seconds


@contextmanager
def strangers(caller, callee):
    """The lab, a public host with coturn, and two hosts that do not meet in the DHT."""
    with NatLab() as lab, tempfile.TemporaryDirectory() as folder:
        coturn(server := lab.host(), Path(folder))
        yield lab, server, lab.host(caller), lab.host(callee)


def ours(caller, callee, turn):
    with strangers(caller, callee) as (lab, server, *hosts):
        _, alice, bob = network_of(lab, *hosts, turn=[f"turn:{USER}:{PASSWORD}@{server.address}"] * turn)
        result = alice.fetch(bob.aid)
        return result.get("path"), result["seconds"]


def theirs(caller, callee, turn):
    relay = f'[[turn_servers]]\nurl = "turn:{{}}:3478"\nusername = "{USER}"\ncredential = "{PASSWORD}"' * turn
    with strangers(caller, callee) as (lab, server, *hosts), ExitStack() as stack:
        lab.make_strangers(*hosts)
        seed = Away(stack, server, [])
        alice, bob = (Away(stack, host, [seed], relay.format(server.address)) for host in hosts)
        aid = bob.rest("POST", "/identity/generate")["aid"]
        with suppress(Refused, TimeoutError):
            wait_until(lambda: bob.rest("GET", "/status")["dht_peers"], HUB_PATIENCE_S)
            time.sleep(HUB_PATIENCE_S)
            aid = bob.serve(stack)
            wait_until(lambda: _resolves(seed, aid), HUB_PATIENCE_S)
        start = time.perf_counter()
        try:
            return "connects" if alice.fetch(aid)[0] == 200 else None, time.perf_counter() - start
        except Refused:
            return None, time.perf_counter() - start


def _resolves(daemon, aid):
    with suppress(Refused):
        return daemon.rest("POST", f"/resolve/{aid}")


def print_matrix(title, one_call, turn, rounds):
    print(f"| {title} | {' | '.join(KINDS)} |\n|---|{'--:|' * len(KINDS)}")
    connected = 0
    for caller in KINDS:
        cells = []
        for callee in KINDS:
            paths, seconds = zip(*(one_call(caller, callee, turn) for _ in range(rounds)), strict=True)
            connected += all(paths)
            mark = "fails, " if not all(paths) else "relay, " if "relay" in paths else ""
            cells.append(f"{mark}{max(seconds):.2f}")
        print(f"| {caller} | {' | '.join(cells)} |", flush=True)
    print(f"\n{connected} of {len(KINDS) ** 2} connect.\n")


def pause_after_a_move(kind, mover_speaks, lead_s):
    with NatLab() as lab:
        _, other, mover = network_of(lab, lab.host("port-restricted"), lab.host(kind))
        speaker, listener = (mover, other) if mover_speaks else (other, mover)
        befriend(other, mover)
        for moved in (False, True):
            if moved:
                time.sleep(lead_s)
                lab.renumber(mover.host.router or mover.host)
            start = time.perf_counter()
            speaker.say(listener.aid, "hello")
            listener.hear()
        return time.perf_counter() - start


def print_moves(rounds):
    print("| Seconds until the next message arrives | The mover writes | The other writes |\n|---|--:|--:|")
    for title, kind in {
        "A public host's own address": "none",
        "Its router's address": "port-restricted",
    }.items():
        cells = []
        for mover_speaks in (True, False):
            pauses = [pause_after_a_move(kind, mover_speaks, 2 * turn / rounds) for turn in range(rounds)]
            cells.append(f"{median(pauses):.1f}; {max(pauses):.1f}")
        print(f"| {title} | {' | '.join(cells)} |")
