"""Our STUN and ICE against aioice, an independent implementation."""

import aioice
import anyio
import pytest
from aioice import stun as theirs

import a2al
from a2al.core import is_quic
from a2al.core.addresses import parse_address
from a2al.core.errors import Malformed
from a2al.core.messages.contacts import Introduction, Invite
from a2al.core.nat import stun
from a2al.core.nat.signaling import Hub
from tests.support.agents import local_node
from tests.support.signalling import calling, guest


@pytest.fixture
def anyio_backend(monkeypatch):
    monkeypatch.setattr(aioice.ice, "get_host_addresses", lambda **_: ["127.0.0.1"])  # it leaves out loopback
    return "asyncio"


@pytest.mark.parametrize("address", [("192.0.2.7", 4121), ("2001:db8::7", 65535)])
def test_each_reads_and_verifies_the_others_messages(address):
    ours = stun.encode(1, stun.StunKind.SUCCESS, b"t" * 12, {0x20: address, 0x06: b"odd:size!"}, b"key")
    read = theirs.parse_message(ours)
    assert read.check_message_integrity(b"key") and not read.check_message_integrity(b"other")
    assert (read.attributes["XOR-MAPPED-ADDRESS"], read.attributes["USERNAME"]) == (address, "odd:size!")
    assert {"MESSAGE-INTEGRITY", "FINGERPRINT"} <= set(read.attributes)

    written = theirs.Message(theirs.Method.BINDING, theirs.Class.ERROR)
    written.attributes |= {"XOR-MAPPED-ADDRESS": address, "ERROR-CODE": (487, "Role Conflict")}
    written.add_message_integrity(b"key")
    message = stun.decode(data := bytes(written))
    assert (message.address(stun.Attribute.MAPPED_ADDRESS), message.error_code) == (address, 487)
    assert message.is_signed_by(b"key") and not message.is_signed_by(b"other")
    for damaged in [*(data[:size] for size in range(len(data))), data[:30] + b"?" + data[31:]]:
        with pytest.raises(Malformed):
            stun.decode(damaged)


@pytest.mark.anyio
async def test_a_hub_is_a_stun_server():
    async with local_node() as hub:
        connection = aioice.Connection(ice_controlling=True, stun_server=parse_address(hub.address))
        await connection.gather_candidates()
        host, reflexive = connection.local_candidates
        await connection.close()
    assert (reflexive.type, reflexive.host, reflexive.port) == ("srflx", host.host, host.port)


async def connect(connection, room):
    await connection.gather_candidates()
    await room.say("cred", u=connection.local_username, p=connection.local_password)
    for candidate in connection.local_candidates:
        await room.say("cand", c=candidate.to_sdp())
    while (word := await room.hear())["t"] != "eoc":
        if word["t"] == "cred":
            connection.remote_username, connection.remote_password = word["u"], word["p"]
        elif word["t"] == "cand":
            await connection.add_remote_candidate(aioice.Candidate.from_sdp(word["c"]))
    await connection.add_remote_candidate(None)
    await connection.connect()


@pytest.mark.anyio
@pytest.mark.parametrize("controlling", [True, False], ids=["its role", "a conflict"])
async def test_it_calls_us(controlling):
    connection, caller = aioice.Connection(ice_controlling=controlling), a2al.Identity.generate().aid
    async with local_node() as hub, local_node(hubs=f"ws://{hub.address}") as node:
        bob = await node.agent("bob")
        try:
            with anyio.fail_after(30):
                async with guest(hub, calling(caller, bob.aid)) as room:
                    await connect(connection, room)
            assert connection._nominated[1].remote_addr == parse_address(node.address)
        finally:
            await connection.close()


@pytest.mark.anyio
@pytest.mark.parametrize("controlling", [False, True], ids=["its role", "a conflict"])
async def test_we_call_it_and_start_quic_on_the_path(controlling):
    connection, callee = aioice.Connection(ice_controlling=controlling), a2al.Identity.generate().aid
    async with local_node() as hub, local_node() as node, guest(hub, "/signal") as link:
        await link.register(callee)
        places = Introduction((parse_address(hub.address),), (Hub.parse(f"ws://{hub.address}"),))
        alice = await node.agent("alice")
        async with anyio.create_task_group() as group:
            group.start_soon(alice.contacts.add, Invite(bytes(15), callee, 2**40, "", places).encode())
            try:
                with anyio.fail_after(30):
                    while (call := await link.hear())["t"] != "incoming":
                        pass  # as a2ald does, it ignores a request for a punch over UDP
                    async with guest(hub, f"/ice?room={call['r']}") as room:
                        await connect(connection, room)
                        assert is_quic(await connection.recv())
            finally:
                await connection.close()
            group.cancel_scope.cancel()
