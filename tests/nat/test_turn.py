"""TURN, against coturn in the NAT lab."""

import json

import pytest
import trustme

import a2al
from tests.support.agents import local_node, tcp_service, until
from tests.support.internet import (
    PASSWORD,
    SECRET,
    USER,
    Remote,
    befriend,
    coturn,
    network_of,
    wait_until,
    web_server,
)

natlab = pytest.mark.natlab


def static(host, transport="", password=PASSWORD):
    return f"turn:{USER}:{password}@{host.address}{transport and '?transport='}{transport}"


@natlab
@pytest.mark.parametrize(
    ("credentials", "protocol"), [("static", "udp"), ("hmac", "tcp"), ("rest", "tls")], ids=lambda word: word
)
def test_one_ends_relay_joins_two_symmetric_nats(lab, tmp_path, credentials, protocol):
    def issue(request):
        asked.append((request.command, request.headers["Authorization"]))
        return 200, json.dumps({"username": USER, "credential": PASSWORD}).encode()

    server, asked, authority, certificate = lab.host(), [], trustme.CA(), tmp_path / "turn.pem"
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert(server.address).private_key_and_cert_chain_pem.write_to_path(certificate)
    coturn(server, tmp_path, hmac=credentials == "hmac", certificate=certificate)
    alice = Remote(lab.host("symmetric"), "trio", {"SSL_CERT_FILE": str(tmp_path / "ca.pem")})
    seeds, bob, carol = network_of(lab, lab.host("symmetric"), lab.host("full-cone"), seeds=1)
    with web_server(alice.host, issue) as port:
        turn = {
            "static": {"username": USER, "password": PASSWORD},
            "hmac": {"secret": SECRET},
            "rest": {"credential_url": f"http://127.0.0.1:{port}/", "authorization": "Bearer key"},
        }[credentials]
        turn["url"] = (
            f"turns:{server.address}" if protocol == "tls" else f"turn:{server.address}?transport={protocol}"
        )
        alice.start(*seeds, turn=[turn])
        assert wait_until(lambda: alice.status()["relay"]).startswith(f"{server.address}:")
    assert alice.fetch(bob.aid).get("path") == bob.fetch(alice.aid).get("path") == "relay"
    assert alice.fetch(carol.aid).get("path") == carol.fetch(alice.aid).get("path") == "direct"
    assert asked == [("POST", "Bearer key")] * (credentials == "rest")


@natlab
def test_where_udp_is_blocked_the_whole_node_runs_over_tcp(lab, tmp_path):
    process = coturn(server := lab.host(), tmp_path, "--stale-nonce=1")
    stuck = Remote(lab.host("udp-blocked"))
    seeds, alice, bob = network_of(
        lab, lab.host("udp-blocked"), lab.host("udp-blocked"), turn=[static(server)]
    )
    assert (bob.status()["nat"], bob.status()["endpoints"]) == (
        "udp-blocked",
        [f"quic://{bob.status()['relay']}"],
    )
    assert alice.fetch(bob.aid).get("path") == "relay"
    assert alice.share(bob.aid, 3_000_000) == bob.collect(tmp_path / "file")

    error = stuck.start(*seeds).fetch(bob.aid)["error"]
    assert "UDP is blocked here" in error and "TURN" in error
    assert stuck.status()["nat"] == "udp-blocked"

    befriend(alice, bob)
    process.kill()
    process.wait()
    coturn(server, tmp_path)
    alice.say(bob.aid, "through a new relay")
    assert bob.hear() == "through a new relay"


@natlab
def test_wrong_credentials_are_named_and_the_next_server_is_used(lab, tmp_path):
    coturn(server := lab.host(), tmp_path)
    carol, wrong = Remote(lab.host("symmetric")), static(server, "udp", "wrong")
    seeds, alice, bob = network_of(lab, lab.host("symmetric"), lab.host("symmetric"), seeds=1, turn=[wrong])
    alice.begin("fetch", bob.aid)
    assert carol.start(*seeds, turn=[wrong, static(server)]).fetch(bob.aid).get("path") == "relay"
    error = alice.finish()["error"]
    assert "refused the credentials" in error and "wrong" not in error


@pytest.mark.parametrize(
    ("turn", "words"),
    [
        ("turn:relay.example", "exactly one of"),
        ("stun:me:hunter2@relay.example", "not a TURN URL"),
        ("turns:me:hunter2@relay.example?transport=udp", "not a TURN URL"),
        ("turn:me:hunter2@relay.example:99999", "not a TURN URL"),
        ("turn:me:hunter2", "not a TURN URL"),
        ("turn::hunter2@relay.example", "needs a `username`"),
        ({"url": "turn:relay.example", "password": "hunter2"}, "not dict"),
    ],
)
def test_a_bad_server_is_refused_at_once_and_its_password_is_not_shown(turn, words):
    with pytest.raises((ValueError, TypeError), match=words) as caught:
        a2al.Node(turn=turn)
    assert "hunter2" not in str(caught.value)


def test_a_servers_secrets_are_not_in_its_repr():
    kinds = [{"password": "hunter2"}, {"secret": "hunter2"}]
    kinds.append({"credential_url": "https://relay.example/?key=hunter2", "authorization": "hunter2"})
    assert "hunter2" not in repr(
        [a2al.TurnServer("turn:relay.example", username="me", **kind) for kind in kinds]
    )


@pytest.mark.anyio
@pytest.mark.parametrize(
    "answer",
    [b"[]", b'{"username": 1, "password": 2}', b"x" * 100_000, None],
    ids=["list", "numbers", "huge", "bad port"],
)
async def test_a_credential_service_that_fails_is_a_warning_that_shows_no_secret(answer, caplog, monkeypatch):
    async def respond(stream):
        await stream.receive()
        await stream.send(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(answer), answer))

    monkeypatch.setenv("ALL_PROXY", "socks5://127.0.0.1:1")
    caplog.set_level("DEBUG")
    async with tcp_service(respond) as port:
        url = f"http://127.0.0.1:{port if answer else 99_999}/?key=hunter2"
        async with local_node(turn=a2al.TurnServer("turn:127.0.0.1", credential_url=url)) as node:
            await until(lambda: "No TURN server gives" in caplog.text)
            assert (await node.status()).relay is None
    assert "hunter2" not in caplog.text


@natlab
def test_a_relay_over_udp_is_replaced_when_udp_is_blocked_in_mid_conversation(lab, tmp_path):
    coturn(server := lab.host(), tmp_path)
    hosts = lab.host("port-restricted"), lab.host("port-restricted")
    _, alice, bob = network_of(lab, *hosts, turn=[static(server)])
    befriend(alice, bob)
    hosts[0].router.run("nft", "add rule ip router through meta l4proto udp drop")
    alice.say(bob.aid, "over TCP")
    assert (bob.hear(), alice.status()["nat"]) == ("over TCP", "udp-blocked")
