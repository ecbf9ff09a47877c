"""The few forwarded methods that need more than being called. Each is known by its class and its name.

Any other method is simply made again at the next owner. It either does no harm twice, or sees to that itself
with a `ForwardedCall`.
"""

from collections.abc import Mapping

from a2al._base.errors import NotAMember
from a2al._runtime.messages.inbox import Inbox
from a2al._runtime.rooms.room import Room
from a2al._runtime.running import RunningNode
from a2al._runtime.service.client import ServiceClient

Method = tuple[type, object]

WAITED_FOR: set[Method] = {(ServiceClient, "open"), (RunningNode, "back_up")}
"""Those with effects outside the database. An owner that leaves finishes them, or does not begin them."""

ERRORS_IF_DONE: dict[Method, type[Exception]] = {
    (RunningNode, "remove_agent"): LookupError,
    (Room, "leave"): NotAMember,
}
"""What a repeat raises if the first try has worked, and which therefore counts as success."""


def may_repeat(method: Method, named: Mapping[str, object]) -> bool:
    """Whether a call may be made again, although an owner that has ended may have begun it."""
    if method == (ServiceClient, "open"):
        return not named["runs_once"]
    return method not in WAITED_FOR


def takes_any_message(method: Method, named: Mapping[str, object]) -> bool:
    """Whether a call could take an answer that another call is about to reserve."""
    return method in ((Inbox, "receive"), (Inbox, "_take_for_handler")) and not named.get("reply_to")
