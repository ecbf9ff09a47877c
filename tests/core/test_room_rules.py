"""Membership and visibility depend on the set of entries and keys, and on nothing else."""

from itertools import permutations
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from a2al.core.rooms.entries import MEMBERSHIP
from a2al.core.rooms.graph import canonical_order
from a2al.core.rooms.history import EntryState
from tests.support.history import Copy, signer, write

PEOPLE = BOSS, ANN, BEN, CAT, DAN = [signer(name) for name in ("boss", "ann", "ben", "cat", "dan")]
GENESIS = write(BOSS, "meta", [], reply_to=b"n" * 32)
BASE = [GENESIS]
for kind, person in [
    ("invite", ANN),
    ("invite", BEN),
    ("invite", CAT),
    ("grant_admin", ANN),
    ("grant_admin", BEN),
]:
    BASE.append(write(BOSS, kind, BASE[-1:], about=person))
TIP = BASE[-1:]


def copy(entries=BASE):
    return Copy(GENESIS.id, BOSS.aid).take(entries)


def outcome(replica):
    history = replica.history
    return dict(history.membership.roles), history.states, canonical_order(history.graph.placed)


def in_every_order(*entries):
    replicas = [copy() for _ in permutations(entries)]
    for replica, order in zip(replicas, permutations(entries), strict=True):
        for entry in order:
            replica.take([entry])
    assert all(outcome(replica) == outcome(replicas[0]) for replica in replicas)
    return replicas[0]


def storm(random):
    """Entries from five writers that hear of each other now and then, and heed no rule."""
    views, entries = {person: copy() for person in PEOPLE}, list(BASE)
    known = {person: list(BASE) for person in PEOPLE}
    for _ in range(random.randrange(5, 60)):
        author, other = random.choice(PEOPLE), random.choice(PEOPLE)
        if random.random() < 0.4:
            views[author].take(known[other])
            known[author] = [*known[author], *known[other]][-500:]
            continue
        kind = random.choice([*MEMBERSHIP, "invite", "revoke", "msg", "msg", "msg"])
        heads = list(views[author].history.graph.heads) if random.random() < 0.9 else [random.choice(entries)]
        entries.append(entry := write(author, kind, heads, about=other, ts=random.randrange(-3, 3)))
        views[author].take([entry])
        known[author].append(entry)
    return entries


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_any_delivery_of_the_same_entries_and_keys_comes_to_the_same(seed):
    entries = storm(random := Random(seed))
    never = {entry.id for entry in entries[1:] if random.random() < 0.1}
    whole = Copy(GENESIS.id, BOSS.aid).take(entries, never)
    for _ in range(3):
        replica, late = copy([]), {entry.id for entry in entries if random.random() < 0.3} - never
        deliveries = [*entries, *random.choices(entries, k=10)]
        random.shuffle(deliveries)
        while deliveries:
            count = random.randrange(1, 8)
            replica.take(deliveries[:count], never | late)
            del deliveries[:count]
            found = {id for id in sorted(late) if id in replica.history.graph and random.random() < 0.2}
            replica.history.verify(found)
            late -= found
            if random.random() < 0.1:
                replica.history.abandon_missing()
        replica.history.verify(late)
        assert outcome(replica) == outcome(whole)
    assert not any(whole.history.states[id] is EntryState.SHOWN for id in never)


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.integers(0, 2**32))
def test_what_a_peer_lacks_is_exactly_what_its_heads_do_not_descend_from(seed):
    def with_ancestors(ids):
        found = set(ids)
        for header in reversed(graph.placed):
            found.update(header.parents if header.id in found else ())
        return found

    graph = copy(storm(random := Random(seed))).history.graph
    held, tips = (random.choices(list(graph.places), k=random.randrange(4)) for _ in range(2))
    lacking = with_ancestors(tips) - with_ancestors(held)
    assert graph.since([*held, b"unknown"], tips) == [id for id in graph.places if id in lacking]


@pytest.mark.parametrize("demotion", ["revoke", "revoke_admin"])
def test_backdating_does_not_save_a_demoted_admins_changes(demotion):
    invite = write(ANN, "invite", TIP, about=DAN, ts=-99)
    ousting, hello = write(ANN, "revoke", [invite], about=CAT, ts=-98), write(DAN, "msg", [invite])
    replica = in_every_order(invite, ousting, hello, write(BOSS, demotion, TIP, about=ANN, ts=99))
    assert (replica.role(DAN), replica.role(CAT), replica.shows(hello)) == ("none", "member", False)


def test_two_admins_that_remove_each_other_are_both_out():
    replica = in_every_order(write(ANN, "revoke", TIP, about=BEN), write(BEN, "revoke", TIP, about=ANN))
    assert replica.role(ANN) == replica.role(BEN) == "revoked"
    assert set(replica.history.states.values()) == {EntryState.SHOWN}


@pytest.mark.parametrize("ruling", [("invite", ANN), ("invite", DAN)], ids=["asks her back", "any change"])
def test_a_removal_that_the_creator_has_seen_cannot_be_answered_by_backdating(ruling):
    removal = write(BEN, "revoke", TIP, about=ANN)
    revenge = write(ANN, "revoke", TIP, about=BEN, ts=-99)
    replica = in_every_order(removal, write(BOSS, ruling[0], [removal], about=ruling[1]), revenge)
    assert (replica.role(BEN), replica.shows(removal), replica.shows(revenge)) == ("admin", True, False)


def test_a_backdated_departure_undoes_none_of_its_authors_invitations():
    invite = write(ANN, "invite", TIP, about=DAN)
    replica = in_every_order(
        invite, hello := write(DAN, "msg", [invite]), write(ANN, "revoke", TIP, about=ANN, ts=-9)
    )
    assert (replica.role(ANN), replica.role(DAN), replica.shows(hello)) == ("revoked", "member", True)


@pytest.mark.limit("Changes of membership")
def test_a_flood_of_changes_uses_up_only_its_authors_allowance():
    flood = [write(CAT, "propose_invite", TIP, about=signer(str(number)), ts=-9) for number in range(40)]
    replica = copy(
        [*BASE, *flood, write(CAT, "revoke", TIP, about=CAT), write(BOSS, "invite", TIP, about=DAN)]
    )
    assert (sum(map(replica.shows, flood)), replica.role(CAT), replica.role(DAN)) == (0, "revoked", "member")
    assert list(copy([*BASE, *flood]).history.membership.roles.values()).count("pending") == 32


def test_a_removed_members_entries_stand_only_if_the_removal_follows_them():
    seen = write(CAT, "msg", TIP, body=b"seen")
    removal = write(ANN, "revoke", [seen], about=CAT)
    racing, later = write(CAT, "msg", [seen], ts=-5), write(CAT, "msg", [removal])
    back = write(ANN, "invite", [removal, racing, later], about=CAT)
    replica = in_every_order(seen, removal, racing, later, back).take([again := write(CAT, "msg", [back])])
    assert [replica.shows(entry) for entry in (seen, racing, later, again)] == [True, False, False, True]


def test_an_unverified_entry_changes_nothing_until_its_key_comes():
    invite = write(ANN, "invite", TIP, about=DAN)
    replica = copy().take([invite, hello := write(DAN, "msg", [invite])], {invite.id})
    assert (replica.role(DAN), replica.shows(invite), replica.shows(hello)) == ("none", False, False)
    replica.history.verify([invite.id])
    assert (replica.role(DAN), replica.shows(invite), replica.shows(hello)) == ("member", True, True)


@pytest.mark.parametrize("nonce", [b"", b"m" * 32], ids=["a2ald's", "ours"])
def test_the_history_of_the_creators_other_room_counts_for_nothing(nonce):
    other = write(BOSS, "meta", [], reply_to=nonce, ts=-1)
    invite = write(BOSS, "invite", [other], about=DAN)
    entries = [other, invite, write(DAN, "msg", [invite])]
    for replica in (copy().take(entries), copy(entries).take(BASE)):
        assert (replica.role(DAN), any(map(replica.shows, entries))) == ("none", False)


def test_a_gap_that_is_given_up_holds_nothing_back_and_can_still_be_filled():
    lost = write(ANN, "msg", TIP)
    beyond = write(BEN, "msg", [lost])
    replica = copy().take([beyond, merged := write(CAT, "msg", [beyond, *TIP])])
    assert (list(replica.history.graph.missing), replica.shows(merged)) == ([lost.id], False)
    replica.history.abandon_missing()
    assert (replica.history.states[beyond.id], replica.shows(merged)) == (EntryState.ORPHANED, True)
    assert outcome(replica.take([lost])) == outcome(copy([*BASE, lost, beyond, merged]))
