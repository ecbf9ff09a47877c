"""`a2al.caller` as a FastAPI dependency, and `as_caller`, which stands in for a node in an app's tests."""

from contextlib import asynccontextmanager
from typing import Annotated

import httpx2
import pytest
from fastapi import Depends, FastAPI, Request, WebSocket, WebSocketDisconnect
from fastapi.testclient import TestClient

import a2al
from a2al.testing import as_caller
from tests.support.agents import pair

ALICE, BOB = (a2al.Identity.generate().aid for _ in range(2))
Caller = Annotated[a2al.AID, Depends(a2al.caller)]


@asynccontextmanager
async def lifespan(app):
    yield {"greeting": "Hello"}


app = FastAPI(lifespan=lifespan)


@app.get("/")
async def greet(who: Caller, request: Request):
    return [request.state.greeting, who, request.client.host]


@app.get("/optional")
async def greet_anyone(request: Request):
    try:
        return a2al.caller(request)
    except LookupError as error:
        return str(error)


@app.websocket("/socket")
async def greet_on_socket(socket: WebSocket, who: Caller):
    await socket.accept()
    await socket.send_text(str(who))
    await socket.close()


@pytest.mark.anyio
async def test_the_dependency_gives_the_agent_that_calls():
    async with pair(app=app) as (alice, bob):
        response = await alice.fetch(bob.aid, f"/?request_or_scope={BOB}")
        assert response.json() == ["Hello", str(alice.aid), str(alice.aid)]


def test_the_dependency_adds_nothing_to_the_openapi_document():
    assert app.openapi()["paths"]["/"]["get"].keys() == {"summary", "operationId", "responses"}


def test_a_request_that_came_some_other_way_is_refused():
    with TestClient(app) as client:
        response = client.get("/")
        assert response.status_code == 403
        assert response.json()["detail"].startswith("This request did not come over A2AL")
        assert client.get("/optional").json() == response.json()["detail"]
        with pytest.raises(WebSocketDisconnect) as caught, client.websocket_connect("/socket"):
            pass
        assert caught.value.code == 1008


@pytest.mark.parametrize("aid", [ALICE, str(BOB)], ids=["AID", "text"])
def test_an_asgi_app_is_called_as_an_aid(aid):
    with TestClient(as_caller(app, aid)) as client:
        assert client.get("/").json() == ["Hello", str(aid), str(aid)]
        with client.websocket_connect("/socket") as socket:
            assert socket.receive_text() == str(aid)


def test_a_wsgi_app_is_called_as_an_aid():
    def wsgi_app(environ, start_response):
        start_response("200 OK", [])
        return [f"{a2al.caller(environ)} {environ['REMOTE_ADDR']}".encode()]

    with httpx2.Client(transport=httpx2.WSGITransport(as_caller(wsgi_app, ALICE))) as client:
        assert client.get("http://test/").text == f"{ALICE} {ALICE}"
