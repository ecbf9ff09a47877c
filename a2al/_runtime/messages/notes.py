"""Sending notes, and asking by note."""

from typing import final

from a2al._base import arguments
from a2al._runtime.messages import validation
from a2al._runtime.messages.inbox import Inbox, Message
from a2al._runtime.messages.outbox import Delivery, Outbox
from a2al._runtime.objects.store import File
from a2al.core.identity.aid import AID
from a2al.core.messages.letters import TEXT_NOTE


@final
class Notes:
    """`agent.notes`: messages to any agent, awake or not, with no need to be its contact."""

    def __init__(self, outbox: Outbox, inbox: Inbox) -> None:
        self._outbox = outbox
        self._inbox = inbox

    async def send(
        self,
        peer: AID | str,
        body: str | bytes = "",
        *,
        reply_to: str | None = None,
        file: File | None = None,
        type: int = TEXT_NOTE,
    ) -> Delivery:
        """Return once the note is on our disk, without waiting for the network. It may be up to 64 KiB.

        `reply_to` is the id of the message that it answers. `type` is a number for the recipient's use.
        `file` is an object, or a path or bytes to copy, which the recipient may then fetch.
        """
        return await self._outbox.send(AID(peer), validation.note(body, reply_to, type), file)

    async def ask(
        self,
        peer: AID | str,
        body: str | bytes = "",
        *,
        timeout: float | None = None,
        reply_to: str | None = None,
        file: File | None = None,
        type: int = TEXT_NOTE,
    ) -> Message:
        """Send a note, and take the peer's answer to it, which no other consumer of the inbox can take.

        It raises `DeliveryFailed` if the note is refused or expires, and `NoAnswer`, which has the note's
        `id`, after `timeout` seconds. A timeout or a cancellation withdraws nothing: the answer then enters
        the inbox like any message.
        """
        timeout = arguments.timeout(timeout)
        question = await self.send(peer, body, reply_to=reply_to, file=file, type=type)
        # The wait begins in the turn of the loop that follows the commit, before any answer can arrive.
        return await self._inbox.receive(reply_to=question.id, timeout=timeout)
