"""A seller's MCP tools, and its page in Chromium."""

import json
import shutil
import time
from contextlib import asynccontextmanager

import anyio
import pytest
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from playwright.async_api import async_playwright, expect
from starlette.applications import Starlette
from starlette.routing import Mount

from a2al.tasks import Wallet, verify_deliverable
from a2al.tasks._money import SANDBOX_TOKEN
from a2al.tasks._web import tools
from a2al.tasks._x402 import Requirement
from tests.support.tasks_fixtures import market, on_a_port, stall, stranger
from tests.tasks.test_payment import sdk_client

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]
HELLO = {"text": "hello"}


@asynccontextmanager
async def connected(http, mode="auto"):
    async with Client(
        streamable_http_client(str(http.base_url.join("/mcp")), http_client=http), mode=mode
    ) as client:
        yield client


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_tool_takes_one_step_with_an_aid_or_a_key(mode, monkeypatch):
    async with market(None, seller := stall(sandbox=True)) as m, stranger(m.shop) as outside:
        async with connected(m.http, mode) as client:
            free, paid = (await client.list_tools()).tools
            assert (free.name, free.input_schema["required"]) == ("text_shout", ["text"])
            assert "0.01 + 0.001 * text" in paid.description
            result = await client.call_tool("text_shout", HELLO)
            assert verify_deliverable(result.structured_content, m.bob.aid, input=HELLO).output == "HELLO"
            for arguments, code in (({"text": 1}, "invalid_input"), ({"text": "fail"}, "too_quiet")):
                result = await client.call_tool("text_shout", arguments)
                assert result.is_error and result.structured_content["error"] == code
            with monkeypatch.context() as patch:
                patch.setattr(tools, "WAIT_S", 0)
                pending = await client.call_tool("text_shout", slow := {"text": "slow", "seconds": 0.5})
            result = await client.call_tool(
                "text_shout", slow | {"quote_id": pending.structured_content["quote_id"]}
            )
            assert result.structured_content["output"] == "SLOW" and seller.runs.count("slow") == 1
        async with connected(outside, mode) as client:
            assert (await client.call_tool("text_shout", HELLO)).structured_content[
                "error"
            ] == "identity_required"
            outside.headers["x-api-key"] = await m.shop.issue_key("acme", on_account=True)
            assert (await client.call_tool("text_paid", HELLO)).structured_content["output"] == "HELLO"
        assert (await m.shop.stats())["origins"]["today"] == {"human": 0, "machine": 0, "mcp": 4}


@pytest.mark.sealed
async def test_a_paid_tool_takes_two_steps():
    from x402.schemas import PaymentRequired

    async with (
        market(None, stall(sandbox=True)) as m,
        stranger(m.shop) as outside,
        connected(outside) as client,
    ):
        first, second = [(await client.call_tool("text_paid", HELLO)).structured_content for _ in range(2)]
        assert first["error"] == "payment_required"
        payment = await sdk_client("11" * 32).create_payment_payload(PaymentRequired.model_validate(first))
        result = await client.call_tool(
            "text_paid", HELLO, meta={"x402/payment": payment.model_dump(by_alias=True)}
        )
        assert (
            result.structured_content["output"] == "HELLO" and result.meta["x402/payment-response"]["success"]
        )
        asked = Requirement.model_validate(second["accepts"][0])
        text = Wallet("22" * 32, SANDBOX_TOKEN)._pay(asked, second["quote_id"], time.time())
        loose = await client.call_tool("text_paid", HELLO | {"payment": text})  # which no retry could find
        assert loose.structured_content.get("error") == "payment_required"
        result = await client.call_tool(
            "text_paid", HELLO | {"quote_id": second["quote_id"], "payment": text}
        )
        assert result.structured_content["output"] == "HELLO"


@pytest.mark.chromium
async def test_a_person_tries_a_service_on_the_page(tmp_path):
    async def browse(url):
        async with async_playwright() as playwright:
            browser = await playwright.chromium.launch(
                executable_path=shutil.which("chromium"), args=["--disable-gpu"]
            )
            (page := await browser.new_page()).on("pageerror", errors.append)
            expect.set_options(timeout=30_000)
            await page.goto(f"{url}/shop/")
            await expect(page.locator("#about")).to_have_text("Words <b>worked</b>.")
            await page.locator("[name=text]").fill("<img src=x>")
            for field, value, words in [
                ("[name=units]", "two", "units is not JSON"),
                ("[name=units]", "2", "needs an identity"),
                ("#key", key, "This is free"),
            ]:
                await page.locator(field).fill(value)
                await page.get_by_role("button", name="Get a quote").click()
                await expect(page.get_by_role("status")).to_contain_text(words)
            await page.get_by_role("button", name="Run it").click()
            await expect(page.locator("#output")).to_have_text("<IMG SRC=X>")
            await expect(page.locator("#terms")).to_contain_text("19")
            await page.screenshot(path=tmp_path / "page.png")
            async with page.expect_download() as download:
                await page.get_by_role("link", name="Save the signed result").click()
            return await anyio.Path(await (await download.value).path()).read_bytes()

    errors = []
    async with market(None, stall()) as m, on_a_port(Starlette(routes=[Mount("/shop", m.shop)])) as url:
        key = await m.shop.issue_key("person")
        saved = await browse(url)
        assert verify_deliverable(saved, m.bob.aid).output == json.loads(saved)["output"] and not errors
        assert (await m.shop.stats())["origins"]["today"]["human"] == 1
