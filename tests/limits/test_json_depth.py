"""Deeply nested JSON is refused, even where a library has raised the recursion limit past the stack."""

import json
import sys

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

import a2al
from a2al._host import process
from a2al.core.json_depth import NestedTooDeeply, parse_json
from a2al.tasks import NotVerified, verify_deliverable
from tests.support.agents import tcp_service
from tests.support.tasks_fixtures import market, stall

DEEP = "[" * 200_000  # enough to overflow a stack of 8 MiB


@pytest.fixture
def raised_recursion_limit():
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(1_000_000)
    yield
    sys.setrecursionlimit(before)


@pytest.mark.limit("Any JSON from a peer or a file")
@given(
    text=st.text('[]{}"\\a\u5b22', max_size=12), encoding=st.sampled_from(["utf-8", "utf-16", "utf-32-be"])
)
def test_the_limit_is_exact_whatever_the_strings_hold(text, encoding):
    value = text
    for level in range(200):
        value = [text, value] if level % 2 else {text: value}
    assert parse_json(json.dumps(value, ensure_ascii=False).encode(encoding)) == value
    with pytest.raises(NestedTooDeeply):
        parse_json(json.dumps([value], ensure_ascii=False).encode(encoding))


@pytest.mark.usefixtures("raised_recursion_limit")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_deep_file_is_refused(encoding, tmp_path):
    path = tmp_path / "deep.json"
    path.write_text(DEEP, encoding=encoding)
    with pytest.raises(a2al.InvalidIdentity, match="not JSON"):
        a2al.Identity.load(path)
    with pytest.raises(NotVerified, match="nested"):
        verify_deliverable(path.read_bytes(), a2al.Identity.generate().aid)


@pytest.mark.anyio
@pytest.mark.usefixtures("raised_recursion_limit")
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("path", ["/quote", "/mcp"])
async def test_a_seller_refuses_a_deep_request(path):
    headers = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    async with market(None, stall()) as m:
        answer = await m.http.post(path, content=DEEP, headers=headers)
    assert answer.status_code == 400
    assert "nested more than" in answer.text


@pytest.mark.anyio
@pytest.mark.usefixtures("raised_recursion_limit")
async def test_a_deep_answer_on_the_port_of_a_stopped_host_counts_as_no_host(tmp_path):
    asked = []

    async def answer(stream):
        asked.append(await stream.receive())
        await stream.send(f"HTTP/1.1 200 OK\r\nContent-Length: {len(DEEP)}\r\n\r\n{DEEP}".encode())

    async with tcp_service(answer) as port:
        (tmp_path / "host.json").write_text(json.dumps({"api": f"http://127.0.0.1:{port}", "token": "t"}))
        assert await anyio.to_thread.run_sync(process.find, tmp_path) is None
    assert asked
