"""Selling work to strangers, and buying it: quotes, quotas, payment and signed results.

A `Seller` offers typed functions as services over HTTP and MCP. A `Buyer` asks for a quote, pays for it by
x402 if it has a price, and gets a `Deliverable` that the seller's AID has signed.
"""

# To read the source, start at `_buyer` or at `_seller`. The buyer is `_buyer`, `_purchases` and
# `_seller_client`. The seller is `_seller`, with what it sells in `_services`, its SQL in `_db` and its
# routes in `_web`. Both use `_wire` (the bodies of the routes), `_money` and `_x402` (payment), `_verify`
# (signed results and the ledger), `_errors` and `_arguments`. `_safe_http` is for handlers that fetch a
# buyer's URL.
from a2al._base.extras import needing_extra
from a2al._serialisation.hooks import refuse_serialisation
from a2al.core.public_names import set_public_module

with needing_extra("tasks"):
    from a2al._app_support.http_service import ServiceUnavailable
    from a2al.tasks._buyer import Buyer
    from a2al.tasks._errors import NotVerified, Refused, TaskFailed, TooExpensive, Unfinished
    from a2al.tasks._money import USDC_ON_BASE, Price, Token
    from a2al.tasks._purchases import Quote
    from a2al.tasks._safe_http import URLRefused, guarded_client
    from a2al.tasks._seller.seller import Seller
    from a2al.tasks._seller.shop import Shop
    from a2al.tasks._services import Job, Order
    from a2al.tasks._verify import Deliverable, verify_deliverable, verify_ledger
    from a2al.tasks._wire import Ticket
    from a2al.tasks._x402 import Facilitator, Payments, Wallet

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

set_public_module(__name__)
refuse_serialisation(__name__)
