"""Large files that wait at named mailboxes."""

import logging
import os
import shutil
from contextlib import asynccontextmanager
from random import Random

import anyio
import pytest
from attrs import define

import a2al
from a2al._runtime.mailbox import file_folder
from a2al._runtime.objects import mailbox_fetch, releaser
from a2al.core.objects.sealing import SealedFile
from tests.support import limits
from tests.support.agents import elsewhere, until
from tests.support.rooms import hears, team

DATA = Random(0).randbytes(2**20 + 70_001)
DAY_S = 24 * 3600


@define
class Site:
    """A seed, and the folders of a mailbox and of the agents that use it."""

    network: object
    path: object
    seed: str
    address: str = ""

    def node(self, name, *, named=False, **options):
        """A node behind NAT, which therefore holds no mail itself."""
        if named:
            options["mailboxes"] = [self.address]
        folder = name and self.path / name
        return self.network.node(folder, nat="port-restricted", bootstrap=self.seed, **options)

    @asynccontextmanager
    async def agent(self, name, **options):
        async with self.node(name, **options) as node:
            yield await node.agent(name)

    async def aid(self, name, **options):
        async with self.agent(name, **options) as agent:
            return agent.aid

    @asynccontextmanager
    async def mailbox(self, name="mailbox", **options):
        options.setdefault("mailbox_for", a2al.ANYONE)
        async with elsewhere(self.network, self.path / name, bootstrap=self.seed, **options) as (node, close):
            self.address = node.address
            yield node, close

    def files(self, name="mailbox"):
        return sorted((self.path / name / "mailbox").glob("*"))

    def held(self):
        return sum(path.stat().st_size for path in self.files())

    async def leave(self, recipient, data=DATA, **options):
        """Have a worker send a file and exit."""
        async with self.agent("worker", named=True, **options) as worker:
            return (await worker.notes.send(recipient, file=data)).id


@asynccontextmanager
async def open_site(network, path):
    async with network.node() as seed:
        yield Site(network, path, seed.address)


async def fetch(agent, *arguments, **options):
    message = await agent.inbox.receive(timeout=60)
    return (await agent.objects.get(message.file, *arguments, **options)).read_bytes()


async def is_empty(mailbox):
    return (await mailbox.status()).mailbox_quota.used_bytes < 2**20


def warnings(caplog):
    return " ".join(record.message for record in caplog.records if record.levelno >= logging.WARNING)


@pytest.mark.parametrize("whose", ["sender's", "recipient's"])
async def test_a_file_waits_sealed_and_is_released_once_fetched(network, tmp_path, whose, caplog):
    async with open_site(network, tmp_path) as site:
        served = await site.aid("worker" if whose == "sender's" else "planner")
        async with site.mailbox(mailbox_for=[served]) as (mailbox, _):
            planner_aid = await site.aid("planner", named=whose == "recipient's")
            async with site.agent("worker", named=whose == "sender's") as worker:
                ref = await worker.objects.put(DATA, name="secret plans.bin")
                await worker.notes.send(planner_aid, file=ref)
            assert not warnings(caplog)
            quota = (await mailbox.status()).mailbox_quota
            assert quota.used_bytes > len(DATA)
            assert (quota.guest_bytes > len(DATA)) == (whose == "recipient's")
            on_disk = b"".join(
                path.read_bytes() for path in (tmp_path / "mailbox").rglob("*") if path.is_file()
            )
            for secret in (DATA[:32], DATA[-32:], b"secret plans", ref.id.encode(), bytes.fromhex(ref.id)):
                assert secret not in on_disk
            async with site.agent("planner", named=whose == "recipient's") as planner:
                message = await planner.inbox.receive(timeout=60)
                with pytest.raises(a2al.TooLarge):
                    await planner.objects.get(message.file, max_bytes=2**20)
                seen = []
                with anyio.fail_after(1):  # far less than a dial of the sender takes to fail
                    path = await planner.objects.get(ref.id, progress=lambda *counts: seen.append(counts))
                assert path.read_bytes() == DATA
                assert seen[-1] == (len(DATA), len(DATA))
            assert not site.files()
            assert await is_empty(mailbox)


@pytest.mark.slow
async def test_a_recipient_that_fetches_at_once_causes_no_upload(network, tmp_path, monkeypatch):
    monkeypatch.setattr(file_folder.FileFolder, "write", lambda *_: pytest.fail("it was uploaded"))
    async with (
        open_site(network, tmp_path) as site,
        site.mailbox(),
        site.agent("planner") as planner,
        site.node("worker", named=True) as node,
    ):
        network.shape(node, up_kbit_s=1000)  # so the fetch outlasts the upload's head start
        delivery = await (await node.agent("worker")).notes.send(planner.aid, file=DATA)
        assert await fetch(planner) == DATA
        await delivery.wait_file(timeout=5)
        await anyio.sleep(30)


@pytest.mark.slow
@pytest.mark.parametrize("who", ["mailbox", "sender"])
async def test_an_upload_resumes_after_a_restart(network, tmp_path, who, monkeypatch):
    written = []
    write = file_folder.FileFolder.write
    monkeypatch.setattr(
        file_folder.FileFolder, "write", lambda *call: (written.append(len(call[3])), write(*call))
    )
    async with open_site(network, tmp_path) as site, site.mailbox() as (mailbox, close):
        planner_aid = await site.aid("planner")
        async with site.node("worker", named=True, shutdown_timeout=0) as node:
            network.shape(node, up_kbit_s=1000)
            delivery = await (await node.agent("worker")).notes.send(planner_aid, file=DATA)
            await until(lambda: site.held() > len(DATA) / 2)
            network.kill(mailbox if who == "mailbox" else node)
            if who == "mailbox":
                await close()
                async with site.mailbox():
                    await delivery.wait_file(timeout=60)
        if who == "sender":
            await site.aid("worker", named=True)
            await close()
        assert len(DATA) < sum(written) < 1.3 * len(DATA)
        async with site.mailbox(), site.agent("planner") as planner:
            assert await fetch(planner) == DATA


@pytest.mark.slow
async def test_a_download_resumes_from_any_byte_and_outlasts_a_restart(network, tmp_path):
    async def restart():
        await until(lambda: seen)
        network.kill(mailbox)
        await close()
        await anyio.sleep(10)
        async with site.mailbox():
            await anyio.sleep_forever()

    async with open_site(network, tmp_path) as site, site.mailbox() as (mailbox, close):
        await site.leave(await site.aid("planner"))
        async with site.node("planner") as node, anyio.create_task_group() as group:
            planner = await node.agent("planner")
            network.shape(node, down_kbit_s=1000)
            message = await planner.inbox.receive(timeout=60)
            (tmp_path / f".{message.file.id}.{bytes(planner.aid).hex()[-8:]}.part").write_bytes(
                DATA[:500_001]
            )
            seen = []
            group.start_soon(restart)
            await planner.objects.get(
                message.file, tmp_path / "out", progress=lambda done, _: seen.append(done)
            )
            group.cancel_scope.cancel()
        assert (tmp_path / "out").read_bytes() == DATA
        assert seen[0] > 500_001
        assert seen == sorted(seen)


@pytest.mark.slow
async def test_a_fetch_follows_an_upload_that_is_under_way(network, tmp_path):
    async with open_site(network, tmp_path) as site, site.mailbox():
        planner_aid = await site.aid("planner")
        async with site.node("worker", named=True) as worker_node:
            network.shape(worker_node, up_kbit_s=500)
            worker = await worker_node.agent("worker")
            await worker.notes.send(planner_aid, file=DATA)
            await until(site.held)
            async with site.node("planner") as node:
                network.move(worker_node, nat="symmetric")  # so that the two cannot connect
                assert await fetch(await node.agent("planner")) == DATA
                assert worker.aid not in [one.peer for one in (await node.status()).connections]


@pytest.mark.slow
@pytest.mark.parametrize("trouble", ["full", "absent", "refusing"])
async def test_the_next_mailbox_takes_what_the_first_does_not(network, tmp_path, trouble, caplog):
    options = {"full": {"mailbox_bytes": 2**20}, "refusing": {"mailbox_for": ()}}.get(trouble, {})
    async with open_site(network, tmp_path) as site, site.mailbox("first", **options) as (first, close):
        first_address = first.address
        planner_aid = await site.aid("planner")
        if trouble == "absent":
            await close()
        async with site.mailbox():
            async with site.agent("worker", mailboxes=[first_address, site.address]) as worker:
                await worker.notes.send(planner_aid, file=DATA)
            expected = {"full": "is full", "absent": "does not answer", "refusing": "does not serve"}[trouble]
            assert f"mailbox at {first_address} {expected}" in warnings(caplog)
            assert not site.files("first")
            async with site.agent("planner") as planner:
                assert await fetch(planner) == DATA


@pytest.mark.slow
async def test_a_close_warns_of_a_file_that_no_mailbox_took_and_the_next_run_uploads_it(
    network, tmp_path, caplog
):
    async with open_site(network, tmp_path) as site:
        async with site.mailbox():
            planner_aid = await site.aid("planner")
        with anyio.fail_after(25):
            await site.leave(planner_aid)
        assert "1 sent file that only it has" in warnings(caplog)
        async with site.mailbox("another"):  # which the message does not name, but the new record does
            await site.aid("worker", named=True)
            async with site.agent("planner") as planner:
                assert await fetch(planner) == DATA


@pytest.mark.slow
async def test_a_file_is_found_after_a_rotation_and_without_its_sender_s_record(
    network, tmp_path, monkeypatch
):
    async def find_nothing(*_):
        return None

    async with open_site(network, tmp_path) as site, site.mailbox():
        await site.leave(await site.aid("planner"))
        async with site.agent("worker", named=True) as worker:
            await worker.rotate()
        monkeypatch.setattr(mailbox_fetch.MailboxFileClient, "look_up", find_nothing)
        async with site.agent("planner") as planner:
            assert await fetch(planner) == DATA


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["swapped", "other bytes"])
async def test_wrong_bytes_are_refused_and_the_sender_is_asked(network, tmp_path, fault, monkeypatch):
    if fault == "other bytes":
        seal = SealedFile.seal
        monkeypatch.setattr(
            SealedFile, "seal", lambda file, at, data, random: seal(file, at, data[::-1], random)
        )
    async with open_site(network, tmp_path) as site, site.mailbox():
        await site.leave(await site.aid("planner"))
        [path] = site.files()
        sealed = bytearray(path.read_bytes())
        piece = 2**16 + 28
        if fault == "swapped":
            sealed[: 2 * piece] = sealed[piece : 2 * piece] + sealed[:piece]
        path.write_bytes(sealed)
        async with site.agent("planner") as planner:
            message = await planner.inbox.receive(timeout=60)
            with pytest.raises(a2al.ObjectUnavailable, match=r"is damaged|do not match"):
                await planner.objects.get(message.file)
            async with site.agent("worker", named=True):
                assert (await planner.objects.get(message.file)).read_bytes() == DATA


@pytest.mark.slow
@pytest.mark.parametrize("way", ["block", "deny", "cancel"])
async def test_a_sender_takes_back_a_file(network, tmp_path, way):
    async with open_site(network, tmp_path) as site, site.mailbox() as (mailbox, _):
        planner_aid = await site.aid("planner")
        id = await site.leave(planner_aid)
        async with site.agent("worker", named=True) as worker:
            await worker.objects.remove((await worker.objects.list())[0])  # which takes nothing back
            await anyio.sleep(1)
            assert site.files()
            if way == "block":
                await worker.contacts.block(planner_aid)
            elif way == "deny":
                await worker.access.deny(planner_aid)
            else:
                delivery = await worker.delivery(id)
                await delivery.cancel()
                await anyio.sleep(5)  # so that its recipient never sees it
                async with site.agent("planner"):
                    await delivery.wait(until="cancelled", timeout=60)
        assert not site.files()
        assert await is_empty(mailbox)


@pytest.mark.slow
@pytest.mark.limit("Releases that an agent owes")
@pytest.mark.parametrize("owes_too_many", [False, True])
async def test_a_recipient_releases_the_file_of_an_expired_note(
    network, tmp_path, monkeypatch, owes_too_many
):
    limits.lower(monkeypatch, releaser, "UNWANTED_OWED_MAX", 64, 0 if owes_too_many else 1)
    async with open_site(network, tmp_path) as site, site.mailbox(), site.agent("planner") as planner:
        async with site.agent("worker", named=True) as worker:
            await worker.notes.send(planner.aid, file=DATA, ttl=20)
        assert site.files()
        await anyio.sleep(30)
        assert bool(site.files()) == owes_too_many


@pytest.mark.slow
@pytest.mark.limit("How long a large file waits")
async def test_files_expire_by_a_clock_that_is_confirmed_and_unfinished_ones_sooner(network, tmp_path):
    async def names_after(days, seed_days):
        async with (
            network.node(tmp_path / "seed", clock_offset_s=seed_days * DAY_S, bootstrap=[]),
            site.mailbox(clock_offset_s=days * DAY_S),
        ):
            await anyio.sleep(30)
        return [path.suffix for path in site.files()]

    async with network.node(tmp_path / "seed") as seed:
        site = Site(network, tmp_path, seed.address)
        async with site.mailbox():
            planner_aid = await site.aid("planner")
            await site.leave(planner_aid)
            async with site.node("worker", named=True, shutdown_timeout=3) as node:
                network.shape(node, up_kbit_s=1000)
                await (await node.agent("worker")).notes.send(planner_aid, file=DATA[1:])
    assert await names_after(30, seed_days=0) == ["", ".part"]
    assert await names_after(2, seed_days=2) == [""]
    assert await names_after(7.1, seed_days=7.1) == []


@pytest.mark.slow
async def test_an_agent_with_no_folder_keeps_its_file_at_the_mailbox_until_done(network, tmp_path):
    identity = a2al.Identity.generate()
    async with open_site(network, tmp_path) as site, site.mailbox():
        async with site.node(None) as node:
            await node.agent("planner", identity=identity)
        await site.leave(identity.aid)
        async with site.node(None) as node:
            assert await fetch(await node.agent("planner", identity=identity)) == DATA
            await anyio.sleep(30)
            network.kill(node)
        async with site.node(None) as node:
            planner = await node.agent("planner", identity=identity)
            message = await planner.inbox.receive(timeout=60)
            assert (await planner.objects.get(message.file)).read_bytes() == DATA
            await message.done()
        assert not site.files()


@pytest.mark.slow
async def test_a_file_that_is_fetched_to_a_dest_stays_at_the_mailbox_until_done(network, tmp_path):
    async with open_site(network, tmp_path) as site, site.mailbox() as (mailbox, _):
        await site.leave(await site.aid("planner"))
        async with site.agent("planner") as planner:
            message = await planner.inbox.receive(timeout=60)
            for _ in range(2):  # as a handler does that works in a temporary folder, and is run again
                (await planner.objects.get(message.file, tmp_path / "out")).unlink()
                await anyio.sleep(10)
            await message.done()
            await until(lambda: is_empty(mailbox))


@pytest.mark.slow
async def test_a_file_goes_to_the_next_mailbox_when_the_one_that_had_it_has_gone(
    network, tmp_path, monkeypatch
):
    monkeypatch.setattr("a2al.core.objects.upload.CHECK_INTERVAL_S", 60)
    async with (
        open_site(network, tmp_path) as site,
        site.mailbox("first") as (first, close),
        site.mailbox("second") as (second, _),
    ):
        planner_aid = await site.aid("planner")
        async with site.agent("worker", mailboxes=[first.address, second.address]) as worker:
            await (await worker.notes.send(planner_aid, file=DATA)).wait_file(timeout=60)
            await close()
            await anyio.sleep(200)
            assert not site.files("second")  # the first may only be restarting
            await anyio.sleep(300)
        async with site.agent("planner") as planner:
            assert await fetch(planner) == DATA


@pytest.mark.slow
async def test_a_file_does_not_wait_at_a_private_address_that_its_recipient_would_not_ask(network, tmp_path):
    async with open_site(network, tmp_path) as site, site.mailbox(nat="port-restricted") as (mailbox, _):
        planner_aid = await site.aid("planner")
        async with network.node(nat=mailbox, bootstrap=site.seed, mailboxes="192.168.0.2:4121") as node:
            delivery = await (await node.agent("worker")).notes.send(planner_aid, file=DATA)
            with pytest.raises(TimeoutError):
                await delivery.wait_file(timeout=60)
            assert [one.state for one in (await node.status()).mailboxes] == ["ok"]


@pytest.mark.slow
async def test_a_backup_has_the_files_and_a_start_tidies_the_folder(network, tmp_path):
    async with open_site(network, tmp_path) as site:
        async with site.mailbox() as (mailbox, _):
            planner_aid = await site.aid("planner")
            await site.leave(planner_aid)
            await site.leave(planner_aid, DATA[1:])
            await mailbox.backup(tmp_path / "backup")
        shutil.rmtree(tmp_path / "mailbox")
        os.rename(tmp_path / "backup", tmp_path / "mailbox")
        kept, lost = site.files()
        lost.rename(lost.with_name("99.part"))
        async with site.mailbox() as (mailbox, _):
            assert site.files() == [kept]
            assert (await mailbox.status()).mailbox_quota.used_bytes < 1.5 * len(DATA)
            async with site.agent("worker", named=True):  # which checks, and stores again what is lost
                await until(lambda: site.held() > 2 * len(DATA), timeout=120)
            async with site.agent("planner") as planner:
                assert [await fetch(planner), await fetch(planner)] == [DATA, DATA[1:]]


@pytest.mark.slow
@pytest.mark.parametrize("end", ["retracted", "removed"])
async def test_an_entry_s_file_is_left_once_for_the_members(network, tmp_path, end):
    async def fetch_entry(name):
        async with site.agent(name) as member:
            [room] = await member.rooms.list()
            return (await member.objects.get((await hears(room, "here")).file)).read_bytes()

    async with open_site(network, tmp_path) as site, site.mailbox():
        async with site.agent("author", named=True) as author:
            async with site.agent("first") as first, site.agent("second") as second:
                room, *others = await team([author, first, second])
                entry = await room.append("here", file=DATA)
                for other in others:
                    await hears(other, "here")
        assert len(site.files()) == 1
        assert await fetch_entry("first") == DATA
        assert site.files()
        async with site.agent("author", named=True) as author:
            [room] = await author.rooms.list()
            await (room.retract(entry.id) if end == "retracted" else room.remove(second.aid))
        assert not site.files()


@pytest.mark.slow
async def test_a_member_that_is_invited_after_the_entry_gets_its_file_while_the_author_is_off(
    network, tmp_path
):
    async with open_site(network, tmp_path) as site, site.mailbox():
        member_aid = await site.aid("member")
        async with site.agent("author", named=True) as author:
            room = await author.rooms.create("Team")
            await room.append("here", file=DATA)
            await anyio.sleep(10)
            assert not site.files()
            await room.invite(member_aid)
        async with site.agent("member") as member:
            room = await member.rooms.join((await member.inbox.receive(timeout=60)).room_link)
            assert (await member.objects.get((await hears(room, "here")).file)).read_bytes() == DATA
        assert not site.files()


@pytest.mark.slow
async def test_an_upload_over_a_long_link_keeps_many_pieces_in_flight(network, tmp_path, scale):
    data = DATA * scale(3, 30)
    async with open_site(network, tmp_path) as site, site.mailbox():
        planner_aid = await site.aid("planner")
        network.delay_s = 0.05
        async with site.agent("worker", named=True) as worker:
            delivery = await worker.notes.send(planner_aid, file=data)
            await delivery.wait(until="stored")
            began = anyio.current_time()
            await delivery.wait_file()
            taken_s = anyio.current_time() - began
        print(f"{len(data) / taken_s / 1e6:.1f} MB/s")
        assert taken_s < len(data) / 2**16 * 0.1 / 2  # half of what a round trip for each piece would take
