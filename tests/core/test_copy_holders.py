"""A holder that answers, and yet does not keep an agent's inbox copies, is asked less and less often."""

from random import Random

import pytest

import a2al
from a2al.core.dht.messages import Features, NodeContact
from a2al.core.dht.outputs import RespondingNode
from a2al.core.identity.delegation import read_proof
from a2al.core.machine import Instant
from a2al.core.messages.copy_holders import DepositCopies
from a2al.core.messages.copying import CopyScheduler, CopySignal
from a2al.core.messages.inbox_copies import InboxCopy
from a2al.core.messages.letters import Letter, LetterKind, LetterSupport
from a2al.core.messages.mailbox import DepositReply

SIGNER = a2al.Identity.generate().signer
HOLDER = RespondingNode(NodeContact(SIGNER.aid, ("192.0.2.1", 1)), Features.MAILBOX, has_parcels=False)
IDS = [f"{number:032x}" for number in range(5)]


def fail_all_but_listings(scheduler, request, now):
    if request.parcels:
        scheduler.handle_failure(request.holder, now)
    else:
        scheduler.handle_deposited(request, DepositReply(()), 1, now)


def keep_only_the_last_page(scheduler, request, now):
    scheduler.handle_deposited(request, DepositReply(tuple(one.tag for one in request.parcels)), 1, now)


def run_with(holder, seconds):
    """Copy five messages to one holder, and return the scheduler and how many requests it has made."""
    scheduler = CopyScheduler(SIGNER, Random(1))
    count = 0
    for id in IDS:
        letter = Letter(id, LetterKind.NOTE, 1, 1, bytes(60_000))  # so that they need two pages
        copy = InboxCopy(letter, read_proof(SIGNER.proof), LetterSupport.FULL, is_contact=False)
        scheduler.handle_received(copy, Instant(0, 0), is_taken=False)
    for second in range(seconds):
        now = Instant(second, second)
        for output in scheduler.drain(now):
            if output is CopySignal.SEARCH:
                scheduler.handle_search([HOLDER], now, has_contacts=True)
            elif isinstance(output, DepositCopies):
                count += 1
                holder(scheduler, output, now)
    return scheduler, count


@pytest.mark.parametrize("holder", [fail_all_but_listings, keep_only_the_last_page])
def test_it_gets_few_requests(holder):
    _, count = run_with(holder, seconds=300)
    assert count < 30


def test_receipts_do_not_wait_for_ever_on_one_that_fails_all_but_listings():
    scheduler, _ = run_with(fail_all_but_listings, seconds=60)
    assert all(map(scheduler.may_acknowledge, IDS))
