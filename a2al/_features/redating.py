"""Keeping the dates of proofs right as the clock is set and as time passes."""

import logging

import anyio

from a2al._background import Alarm
from a2al._clock import Clock
from a2al._errors import StorageFailed
from a2al._features.keyring import Keyring
from a2al._system import System
from a2al.core.identity.authority import Authority

LOOK_S = 60.0  # a key's date arrives by the wall clock, which runs on while the machine sleeps

logger = logging.getLogger("a2al.agents")


async def keep_redating(keyring: Keyring, authority: Authority, clock: Clock, system: System) -> None:
    """Give the node's agents the proofs that suit the time, and forget other AIDs' that are dated ahead."""
    alarm = Alarm()
    clock.listeners.append(alarm.ring)
    while True:
        try:
            await keyring.redate_all()
        except StorageFailed as error:
            logger.error("%s", error)
        if clock.is_confirmed:
            authority.forget_dated_ahead(system.wall())
        wait_s = keyring.next_change_at - system.wall()
        alarm.ring_by(anyio.current_time() + (wait_s if 0 < wait_s < LOOK_S else LOOK_S))
        await alarm.wait()
