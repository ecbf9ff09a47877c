"""What a seller reads from a buyer, and a buyer or an auditor from a seller."""

import base64
import json

import a2al
from a2al._app_support import canonical_json as documents
from a2al.tasks import USDC_ON_BASE, NotVerified, Wallet, verify_deliverable, verify_ledger
from a2al.tasks._verify import FIRST_PREV_HASH, PURPOSE, line_hash, sign_deliverable
from a2al.tasks._x402 import BadPayment, Payment, Requirement
from tests.fuzz.registry import each, target

NOW = 1.8e9
ASKED = Requirement.of(USDC_ON_BASE, 1, "0x" + "1" * 40, 100)
SELLER = a2al.Identity.generate()

_SECOND = json.loads(base64.b64decode(Wallet(b"\1" * 32, USDC_ON_BASE)._pay(ASKED, "", NOW)))
_FIRST = {"x402Version": 1, "network": "base", "payload": _SECOND["payload"]}


@target(*(json.dumps(one).encode() for one in (_FIRST, _SECOND)), errors=(BadPayment,))
def x402_payment(data):
    payment = Payment.read(base64.b64encode(data).decode())
    payment.check_terms(ASKED)
    payment.check_times(NOW, 60)
    documents.encode(payment.for_facilitator(ASKED))
    if payment.payload.model_dump() != _SECOND["payload"]:  # to spare milliseconds on one known to pass
        payment.check_signature(ASKED)


_ERRORS = NotVerified, a2al.InvalidIdentity, documents.BadDocument
_LINE = {"seq": 1, "event": "checked", "units": 0.5, "prev_hash": FIRST_PREV_HASH}
_FACTS = dict.fromkeys(["task_id", "service", "input_hash", "ledger_hash"], "a")
_DELIVERABLE = sign_deliverable(SELLER, {**_FACTS, "sandbox": False, "output": [{"é": 1}]}, SELLER.issued_at)


@target(
    json.dumps(_DELIVERABLE).encode(),
    json.dumps([{**_LINE, "hash": line_hash(_LINE)}]).encode(),
    base64.urlsafe_b64decode(SELLER.sign(b"", purpose=PURPOSE) + "=="),
    errors=_ERRORS,
)
def task_evidence(data):
    def signature(data):
        text = base64.urlsafe_b64encode(data).rstrip(b"=").decode()
        return a2al.verify_signature(SELLER.aid, b"", text, purpose=PURPOSE)

    def resigned(data):
        if isinstance(facts := documents.read(data), dict):
            facts.pop("signature", None)
            return verify_deliverable(sign_deliverable(SELLER, facts, SELLER.issued_at), SELLER.aid)
        return verify_ledger(facts) if isinstance(facts, list) else None

    def as_given(data):
        return verify_deliverable(data, SELLER.aid)

    each(data, signature, resigned, as_given, errors=_ERRORS)
