"""The metrics, as OpenTelemetry's SDK reads them and as a host shows them."""

import anyio
import pytest
from prometheus_client.parser import text_string_to_metric_families

import a2al
from tests.support import telemetry
from tests.support.agents import mirror, pair
from tests.support.hosted import eventually, hosted


async def test_calls_and_failures_are_counted(network, measured):
    async def app(scope, receive, send):
        if scope.get("path") == "/raise":
            raise KeyError
        await mirror(scope, receive, send)

    async with pair(network, app) as (alice, bob):
        for path, method in [("/a", "GET"), ("/b", "GET"), ("/raise", "GET"), ("/", "ODD")]:
            await alice.fetch(bob.aid, path, method=method)
        await (await alice.notes.send(bob.aid)).wait()
        await bob.access.deny(alice.aid)
        with pytest.raises(a2al.AccessDenied):
            await alice.fetch(bob.aid, "/")
        with pytest.raises(a2al.DeliveryFailed):
            await (await alice.notes.send(bob.aid)).wait()
        with pytest.raises(a2al.PeerNotFound):
            await alice.fetch(a2al.Identity.generate().aid, "/")
    assert measured.read("a2al.client.request.duration") == {
        "GET 200": 2,
        "_OTHER 200": 1,
        "500 GET 500": 1,
        "AccessDenied GET": 1,
        "PeerNotFound GET": 1,
    }
    assert measured.read("a2al.server.request.duration") == {
        "GET 200": 2,
        "_OTHER 200": 1,
        "KeyError GET 500": 1,
    }
    assert measured.read("a2al.server.denials") == {"": 1}
    assert measured.read("a2al.dial.failures") == {"PeerNotFound": 1, "PeerUnreachable": 0}
    assert measured.read("a2al.deliveries") == {
        "delivered": 1,
        "failed": 1,
        "expired": 0,
        "cancelled": 0,
        "dead": 0,
    }


async def test_a_full_database_is_counted(network, measured):
    async with network.node() as node:
        me = await node.agent("me")
        await node._services.store.run(lambda db: db.execute("PRAGMA max_page_count = 1").fetchall())
        with pytest.raises(a2al.StorageFailed):
            await me.notes.send(me.aid, bytes(60_000))
        assert measured.read("a2al.storage.failures") == {"": 1}


async def test_gauges_add_up_over_open_nodes_though_the_provider_comes_late(network):
    nobody = a2al.Identity.generate().aid
    async with network.node() as first:
        alice = await first.agent("alice")
        await alice.notes.send(nobody)
        await (await alice.notes.send(alice.aid)).wait()
        with telemetry.measuring() as measured:
            async with network.node() as second:
                bob = await second.agent("bob")
                await bob.notes.send(nobody)
                for _ in range(2):
                    await (await alice.notes.send(bob.aid)).wait()
                await bob.inbox.receive(hold=True)
                await anyio.sleep(61)
                assert measured.read("a2al.inbox.messages") == {
                    "unread": 2,
                    "held": 1,
                    "taken": 0,
                    "deferred": 0,
                    "dead": 0,
                }
                assert measured.read("a2al.outbox.messages") == {"queued": 2, "stored": 0}
                statuses = [await node.status() for node in (first, second)]
                assert measured.read("a2al.dht.peers")[""] >= sum(status.peers for status in statuses) > 0
                connections = sum(len(status.connections) for status in statuses)
                assert sum(measured.read("a2al.connections").values()) >= connections > 0
            assert measured.read("a2al.inbox.messages") == {
                "unread": 1,
                "held": 0,
                "taken": 0,
                "deferred": 0,
                "dead": 0,
            }
            assert measured.read("a2al.outbox.messages") == {"queued": 1, "stored": 0}


@pytest.mark.sealed
def test_a_host_shows_its_metrics_to_those_whom_its_guard_admits(tmp_path):
    def scrape():
        response = api.get("/metrics")
        assert response.headers["content-type"].startswith("text/plain")
        families = text_string_to_metric_families(response.text)
        return {(one.name, *one.labels.values()): one.value for family in families for one in family.samples}

    with hosted(tmp_path / "host", "--require-token") as api:
        assert api.get("/metrics").status_code == 401
        api.headers["authorization"] = f"Bearer {api.token}"
        assert scrape()["a2al_inbox_messages", "unread"] == 0
        alice, bob = api.agent("alice"), api.agent("bob")
        api.rest("POST", f"/agents/{alice}/mailbox/send", recipient=bob, msg_type=3, body_base64="aGk=")
        assert not api.get(f"/aid/{bob}/").is_success
        eventually(lambda: scrape()["a2al_deliveries_total", "delivered"] == 1)
        samples = scrape()
    assert samples["a2al_inbox_messages", "unread"] == 1
    assert samples["a2al_connections", "local"] > 0
    assert [n for key, n in samples.items() if key[0] == "a2al_client_request_duration_seconds_count"] == [1]
