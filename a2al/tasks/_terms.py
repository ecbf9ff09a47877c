"""What a seller offers and on what terms, fixed for as long as it is open."""

from collections.abc import Awaitable, Callable, Mapping
from decimal import Decimal
from typing import Any, final

from attrs import frozen

from a2al import AID
from a2al.tasks._errors import Refused
from a2al.tasks._payments import Payments
from a2al.tasks._services import Service


@final
@frozen
class Order:
    """What a policy is shown before a quote. `buyer` is a verified AID, and `key_name` an API key's."""

    service: str
    input: Mapping[str, Any]
    price: Decimal
    buyer: AID | None
    key_name: str | None


Policy = Callable[[Order], str | Awaitable[str | None] | None]


@frozen
class Terms:
    name: str
    description: str
    services: Mapping[str, Service]
    payments: Payments | None
    sandbox: bool
    policy: Policy | None
    daily_tasks: int
    daily_budget: float

    def service(self, name: str) -> Service:
        if name not in self.services:
            message = f"There is no service {name!r:.80}. There are: {', '.join(self.services)}."
            raise Refused(message, "unknown_service", 404)
        return self.services[name]
