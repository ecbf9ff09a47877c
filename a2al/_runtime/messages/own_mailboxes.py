"""Checking that the node's named mailboxes serve one of its agents, and have space for it."""

import math

import anyio

from a2al._net.pool import Pool
from a2al._net.rpc import FAILURES, request
from a2al._runtime.mailbox.named import MailboxState, NamedMailbox, NamedMailboxes
from a2al.core.addresses import Address
from a2al.core.identity.aid import AID
from a2al.core.messages import mailbox
from a2al.core.messages.mailbox import DepositReply, DepositRequest

CHECK_INTERVAL_S = 500.0  # so that each of the rarest polls makes one


class TermsCheck:
    """Asks named mailboxes what they would keep for one agent, since only its senders would find out."""

    def __init__(self, agent: AID, pool: Pool, named_mailboxes: NamedMailboxes) -> None:
        self._agent = agent
        self._pool = pool
        self._named_mailboxes = named_mailboxes
        self._checked_at: dict[Address, float] = {}

    async def run_if_due(self, named: NamedMailbox) -> None:
        """Make an empty deposit for the agent itself, and report the answer."""
        address = named.address
        now = anyio.current_time()
        if address not in self._named_mailboxes.own:
            return
        is_ok = self._named_mailboxes.state(address) is MailboxState.OK
        if is_ok and now < self._checked_at.get(address, -math.inf) + CHECK_INTERVAL_S:
            return
        holder = named.node.contact
        fields = DepositRequest(self._agent, is_named=True, after=b"\xff" * mailbox.TAG_BYTES).fields()
        try:
            reply = DepositReply.read(
                await request(
                    self._pool,
                    self._agent,
                    holder.aid,
                    mailbox.MAGIC,
                    fields,
                    mailbox.FRAME_BYTES_MAX,
                    holder.address,
                )
            )
        except FAILURES:
            self._named_mailboxes.report(address, MailboxState.ABSENT)
            return
        self._checked_at[address] = now
        self._named_mailboxes.report_terms(address, self._agent, reply.free_bytes)
