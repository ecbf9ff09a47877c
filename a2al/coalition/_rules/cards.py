"""Writing and verifying the Agent Card in which a participant declares its key.

Anyone can sign a card, so one whose URL has an AID must also be signed by that AID. That signature is the
card's tie.
"""

from typing import Any, Literal

from attrs import frozen
from pydantic import BaseModel, Field, ValidationError

from a2al._app_support import canonical_json
from a2al.coalition._errors import Refused
from a2al.coalition._rules import values
from a2al.coalition._rules.messages import EXTENSION, without
from a2al.coalition._rules.values import Json, Jwk, JwsKey, JwsPublicKey
from a2al.core.identity import signatures
from a2al.core.identity.aid import AID

PATH = "/.well-known/agent-card.json"
TIE = "urn:a2al:aid-tie:1"  # the URI of our extension, and the purpose of its signature
CARD_BYTES_MAX = 16 * 1024
SIGNATURES_MAX = 4

Part = Literal["member", "host"]


@frozen
class Card:
    """What a verified card establishes: a participant's URL and key, and its AID if the card has a tie."""

    url: str
    key: JwsPublicKey
    aid: AID | None


class _Extension(BaseModel):
    """An extension that a card declares."""

    uri: str
    params: dict[str, Any] = Field(default_factory=dict)


class _Capabilities(BaseModel):
    """A card's capabilities, of which only the extensions are read."""

    extensions: list[_Extension]


class _Signature(BaseModel):
    """One of a card's signatures: a JWS header and the signature under it."""

    protected: str
    signature: str


class _Card(BaseModel):
    """The fields of an Agent Card that are read here. Any others are ignored."""

    capabilities: _Capabilities
    signatures: list[_Signature] = Field(max_length=SIGNATURES_MAX)


class _Params(BaseModel):
    """The parameters of the coalition extension: the parts that an agent can play, and its keys."""

    roles: list[str]
    keys: list[Jwk]


def url_of(aid: AID) -> str:
    return f"a2al://{aid}{PATH}"


def tied_content(url: str, key: JwsPublicKey) -> bytes:
    """What an AID signs to say that this card's key is its own."""
    return canonical_json.encode({"card_url": url, "key": key.jwk})


def write(name: str, part: Part, key: JwsKey, base_url: str, tie: str) -> Json:
    """Make a signed card, in the form that protobuf's JSON keeps, so that A2A's SDK signs the same bytes."""
    params: Json = {"roles": [part], "keys": [key.public.jwk]}
    if part == "member":
        params |= {"vault": "local", "surfaces": []}
    skill = {"id": part, "name": part, "description": f"Is a coalition's {part}.", "tags": ["coalition"]}
    card = {
        "name": name,
        "description": skill["description"],
        "version": "0.1",
        "supportedInterfaces": [
            {"url": f"{base_url}/a2a", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
        ],
        "capabilities": {
            "streaming": False,
            "extensions": [{"uri": EXTENSION, "params": params}, {"uri": TIE, "params": {"signature": tie}}],
        },
        "defaultInputModes": ["application/json"],
        "defaultOutputModes": ["application/json"],
        "skills": [skill],
    }
    protected, _, signature = key.sign(_pruned(card)).partition("..")
    return {**card, "signatures": [{"protected": protected, "signature": signature}]}


def read(given: Any, url: str, part: Part, now: float) -> Card:
    """Verify a card that is said to be at this URL, or raise `Refused`."""
    try:
        # Nested, as it will be in a page of the log, which every member must be able to read.
        if len(canonical_json.encode([[[given]]])) > CARD_BYTES_MAX:
            raise ValueError(f"it is over {CARD_BYTES_MAX} bytes")
        card = _Card.model_validate(given)
        extensions = {one.uri: one.params for one in card.capabilities.extensions}
        params = _Params.model_validate(extensions[EXTENSION]) if EXTENSION in extensions else None
        if params is None or part not in params.roles:
            raise ValueError(f"it does not declare the coalition extension, as a {part}")
        live = {one.kid: one.key for one in params.keys if one.not_after is None or now <= one.not_after}
        key = _signing_key(card, _pruned(without(given, "signatures")), live)
        aid = None
        if "a2al:" in url.lower():
            aid = AID(url.removesuffix(PATH))
            if url != url_of(aid):
                raise ValueError(f"its URL is not {url_of(aid)}")
            signatures.verify(aid, tied_content(url, key), str(extensions.get(TIE, {}).get("signature")), TIE)
        return Card(url, key, aid)
    except ValueError as error:
        cause = (
            canonical_json.describe_errors(error)
            if isinstance(error, ValidationError)
            else str(error).rstrip(".")
        )
        raise Refused(f"The card is refused: {cause}.", "bad_card") from None


def _signing_key(card: _Card, signed: Any, keys: dict[str, JwsPublicKey]) -> JwsPublicKey:
    """Find the key that signed the card. Only the card's own are tried: a `jku` is never followed."""
    for one in card.signatures:
        match canonical_json.read(values.from_base64url(one.protected)):
            case {"alg": "EdDSA", "kid": str(kid)} if kid in keys:
                if keys[kid].has_signed_under(one.protected, signed, one.signature):
                    return keys[kid]
    raise ValueError("it is not signed by a key of its own that is still valid")


def _pruned(value: Any) -> Any:
    """Drop every empty text, list and object, as A2A does before it signs a card. None if nothing is left."""
    if isinstance(value, dict):
        members = {name: _pruned(one) for name, one in value.items()}
        return {name: one for name, one in members.items() if one is not None} or None
    if isinstance(value, list):
        items = [_pruned(one) for one in value]
        return [one for one in items if one is not None] or None
    return None if value == "" else value
