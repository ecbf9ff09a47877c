"""An A2A 1.0 agent at an AID, with a signed card, and a client that ties the card to that AID.

Needs `pip install 'a2a-sdk[http-server,signing]'`. The SDK's server runs on asyncio only.
"""

import asyncio
import os
from contextlib import asynccontextmanager

# Or importing the SDK warns that its old tracing is deprecated.
os.environ.setdefault("OTEL_INSTRUMENTATION_A2A_SDK_ENABLED", "false")

from a2a.auth.user import User
from a2a.client import ClientConfig, create_client
from a2a.helpers import get_stream_response_text, new_text_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import DefaultServerCallContextBuilder, create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore
from a2a.types import AgentCard, Role, SendMessageRequest
from a2a.utils.errors import UnsupportedOperationError
from a2a.utils.signing import SignatureVerificationError, create_agent_card_signer, create_signature_verifier
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from jwt import PyJWK
from jwt.algorithms import OKPAlgorithm
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

import a2al

KEY_PATH = "/card-key"  # this example's convention, and no part of A2A


class Shouter(AgentExecutor):
    async def execute(self, context, event_queue):
        answer = f"{context.get_user_input().upper()} for {context.call_context.user.user_name}"
        await event_queue.enqueue_event(new_text_message(answer))

    async def cancel(self, context, event_queue):
        raise UnsupportedOperationError


class Caller(User):
    """The verified AID as the SDK's user, by whose name it keeps one caller's tasks from another."""

    is_authenticated = True

    def __init__(self, request):
        self._aid = a2al.caller(request)

    @property
    def user_name(self):
        return str(self._aid)


class CallerContext(DefaultServerCallContextBuilder):
    def build_user(self, request):
        return Caller(request)


def make_card(aid):
    return AgentCard(
        name="Shouter",
        description="Says it louder.",
        version="1.0.0",
        supported_interfaces=[
            {"url": f"a2al://{aid}/a2a", "protocol_binding": "JSONRPC", "protocol_version": "1.0"}
        ],
        capabilities={"streaming": True},
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[{"id": "shout", "name": "Shout", "description": "Upper-cases text.", "tags": ["text"]}],
    )


def sign(card, key):
    # The signer's default algorithm is HS256, so name ours.
    return create_agent_card_signer(key, {"alg": "EdDSA", "kid": "card", "typ": "JOSE"})(card)


def make_app(card, public_key):
    handler = DefaultRequestHandler(Shouter(), InMemoryTaskStore(), card)

    async def card_key(request):
        return JSONResponse(OKPAlgorithm.to_jwk(public_key, as_dict=True))

    @asynccontextmanager
    async def lifespan(app):
        yield
        await handler.aclose()

    routes = [
        Route(KEY_PATH, card_key),
        *create_agent_card_routes(card),
        *create_jsonrpc_routes(handler, rpc_url="/a2a", context_builder=CallerContext()),
    ]
    return Starlette(routes=routes, lifespan=lifespan)


async def verifier_for(me, aid):
    """A check that a card is this AID's own, wherever the card came from.

    Anyone can sign a card, so the key comes from the AID, over a connection that proves who answers, and
    never from the card or its `jku`. Anyone can also copy a card and its key, so the card must lead back
    to this AID and nowhere else.
    """
    key = PyJWK((await me.fetch(aid, KEY_PATH, max_bytes=4096)).raise_for_status().json(), "EdDSA")
    check_signature = create_signature_verifier(lambda kid, jku: key, ["EdDSA"])

    def verify(card):
        check_signature(card)
        urls = [interface.url.lower() for interface in card.supported_interfaces]
        if not urls or not all(url.startswith(f"a2al://{aid}/".lower()) for url in urls):
            raise SignatureVerificationError(f"This card leads to {urls}, so it is not the card of {aid}.")

    return verify


async def ask(me, aid, text):
    verify = await verifier_for(me, aid)
    async with me.http_client() as http:
        client = await create_client(
            f"a2al://{aid}", ClientConfig(httpx_client=http), signature_verifier=verify
        )
        request = SendMessageRequest(message=new_text_message(text, role=Role.ROLE_USER))
        return "".join([get_stream_response_text(reply) async for reply in client.send_message(request)])


async def main():
    async with (
        a2al.Node(listen="127.0.0.1:0") as first,
        a2al.Node(listen="127.0.0.1:0", bootstrap=first.address) as second,
    ):
        service, me = await first.agent("service"), await second.agent("me")
        key = Ed25519PrivateKey.generate()  # for cards only; keep it if they should outlive this run
        await service.serve(make_app(sign(make_card(service.aid), key), key.public_key()))
        await service.access.allow(me.aid)
        print(await ask(me, service.aid, "hello"))


if __name__ == "__main__":
    asyncio.run(main())
