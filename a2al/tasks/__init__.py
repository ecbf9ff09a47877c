"""Selling work to strangers, and buying it: quotes, quotas, payment and signed results."""

from a2al._base.extras import needing_extra

with needing_extra("tasks"):
    from a2al._app_support.http_service import ServiceUnavailable
    from a2al.tasks._buyer import Buyer, Quote
    from a2al.tasks._errors import NotVerified, Refused, TaskFailed, TooExpensive, Unfinished
    from a2al.tasks._evidence import Deliverable, verify_deliverable, verify_ledger
    from a2al.tasks._guard import URLRefused, guarded_client
    from a2al.tasks._job import Job
    from a2al.tasks._money import USDC_ON_BASE, Price, Token
    from a2al.tasks._payments import Facilitator, Payments
    from a2al.tasks._seller import Seller
    from a2al.tasks._shop import Shop
    from a2al.tasks._terms import Order
    from a2al.tasks._ticket import Ticket
    from a2al.tasks._wallet import Wallet

__all__ = [
    "USDC_ON_BASE",
    "Buyer",
    "Deliverable",
    "Facilitator",
    "Job",
    "NotVerified",
    "Order",
    "Payments",
    "Price",
    "Quote",
    "Refused",
    "Seller",
    "ServiceUnavailable",
    "Shop",
    "TaskFailed",
    "Ticket",
    "Token",
    "TooExpensive",
    "URLRefused",
    "Unfinished",
    "Wallet",
    "guarded_client",
    "verify_deliverable",
    "verify_ledger",
]
