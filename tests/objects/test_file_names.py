"""Ordinary file names arrive unchanged by every way in, and a host's tools write over no file."""

import hashlib
import os
import sys
from urllib.parse import unquote

import pytest

from tests.api.test_arguments import KEY_HEX, KEY_JSON
from tests.support.agents import pair
from tests.support.hosted import ENV, eventually, hosted
from tests.support.messages import befriend, collect
from tests.support.rooms import hears, team
from tests.support.shell import Shell

NAMES = [
    "re\u0301sume\u0301 (final), v2 & more #1 100%.pdf",  # combining accents, as macOS stores them
    "資料\u3000一覧.xlsx",
    "रिपोर्ट क्\u200dष.txt",
    "نامه\u200cها.docx",  # noqa: RUF001
    "\u200fדוח 2024\u200e.pdf",  # noqa: RUF001
    "รายงาน\u200bประจำปี.txt",
    "👩\u200d👩\u200d👧 ❤\ufe0f \U0001faef.png",  # the last is newer than some Pythons' tables
    "\U0001f3f4\U000e0067\U000e0062\U000e0073\U000e0063\U000e0074\U000e007f.png",  # the flag of Scotland
    "Screenshot at 9.41.00\u202fAM\u00a0copy.png",
    "長" * 83 + "ab.txt",  # 255 bytes
]


@pytest.mark.slow
async def test_names_arrive_unchanged_by_note_chat_and_room(network, tmp_path):
    async with pair(network) as (alice, bob):
        await befriend(alice, bob)
        ours, theirs = await team([alice, bob])
        for name in NAMES:
            (source := tmp_path / name).write_text(name)
            await alice.notes.send(bob.aid, file=source)
            await alice.chat(bob.aid).send(file=await alice.objects.put(source))
            await ours.append(source.stem[:9], file=source)
            received = [*await collect(bob, 2), await hears(theirs, source.stem[:9])]
            assert [one.file.name for one in received] == [name] * 3
            assert (await bob.objects.get(received[0].file, f"{tmp_path}/in/")).read_text() == name
        assert sorted(os.listdir(tmp_path / "in")) == sorted(NAMES)
        other = await bob.objects.get(await bob.objects.put(b"other", name=NAMES[-1]), tmp_path / "in")
        assert other.name == "長" * 82 + " (2).txt"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    """Its locale can spell only ASCII. Ada has the contacts bob and eve."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}.items():
            patch.setitem(ENV, name, value)
        with hosted(tmp_path_factory.mktemp("names") / "data") as api:
            patch.undo()
            api.shell, api.files = Shell(api.folder, api), api.folder / "files"
            api.aids = {name: api.agent(name) for name in ("ada", "bob", "eve")}
            for name in ("bob", "eve"):
                api.shell("add", api.shell("invite", "--aid", name), "--aid", "ada")
            yield api


def send(host, sender, name, content):
    """Return the object's id, once ada has the message."""
    id = host.post(f"/agents/{sender}/cas", params={"name": name}, content=content).json()["object_id"]
    host.tool("chat_send", aid=sender, peer=host.aids["ada"], object_id=id)
    arrived(host, sender, id)
    return id


def arrived(host, sender, id):
    def entries():
        read = host.tool("chat_read", aid="ada", peer=host.aids[sender], limit=100)
        return [entry for entry in read["entries"] if entry.get("ref") == id]

    return eventually(entries)[-1]


def refusal(host, tool, **arguments):
    response = host.post("/mcp/call", json={"tool": tool, "args": {"aid": "ada", **arguments}})
    assert response.is_client_error, response.text
    return response.text


@pytest.mark.sealed
@pytest.mark.skipif(sys.getfilesystemencoding() != "utf-8", reason="the test itself must spell the names")
def test_names_arrive_unchanged_by_rest_tools_and_the_command(host, tmp_path):
    folder = host.files / "received" / host.aids["bob"]
    for number, name in enumerate(NAMES):
        (source := host.files / name).write_text(name)
        id = hashlib.sha256(name.encode()).hexdigest()
        if number % 2:
            host.shell("chat", "send", "--aid", "bob", "--peer", "ada", "--file", source)
        else:
            host.tool("chat_send", aid="bob", peer=host.aids["ada"], path=name)
        assert arrived(host, "bob", id)["name"] == name
        got = host.tool("group_object_get", aid="ada", object_id=id, hint_aid=host.aids["bob"])
        assert (got["path"], (folder / name).read_text()) == (str(folder / name), name)
        assert unquote(host.get(f"/agents/ada/cas/{id}").headers["content-disposition"]).endswith(name)
    for name in NAMES[4:6]:
        id = hashlib.sha256(name.encode()).hexdigest()
        assert host.shell("group", "object", "get", "--aid", "ada", "--hash", id) == str(folder / name)


@pytest.mark.sealed
def test_each_peers_files_land_in_a_folder_of_their_own(host):
    (project := host.files / "project").mkdir()
    (host.files / "plan.txt").write_text("mine")
    ids = [send(host, *sent) for sent in [("bob", "plan.txt", b"1"), ("eve", "../plan.txt", b"2")]]
    ids.append(send(host, "eve", "plan.txt", b"3"))
    for dest, top in [("", host.files / "received"), (".", host.files / "received"), ("project", project)]:
        paths = [host.tool("group_object_get", aid="ada", object_id=id, dest=dest)["path"] for id in ids]
        bobs, eves = top / host.aids["bob"], top / host.aids["eve"]
        assert paths == [str(bobs / "plan.txt"), str(eves / "plan.txt"), str(eves / "plan (2).txt")]
    assert (host.files / "plan.txt").read_text() == "mine"
    send(host, "eve", "renamed.sh", b"1")  # Bob's bytes, which gives her no say in his folder
    assert host.tool("group_object_get", aid="ada", object_id=ids[0], dest="again/")["path"] == str(
        host.files / "again" / host.aids["bob"] / "plan.txt"
    )


@pytest.mark.sealed
def test_neither_a_tool_nor_the_command_replaces_a_file(host):
    (mine := host.files / "notes.txt").write_text("mine")
    host.tool("group_object_put", aid="ada", path="notes.txt")  # to serve a file is not to have written it
    id = send(host, "eve", "notes.txt", b"hers")
    assert "is not replaced" in refusal(host, "group_object_get", object_id=id, dest="notes.txt", force=True)
    get = "group", "object", "get", "--aid", "ada", "--hash", id, "-o"
    assert "is not replaced" in host.shell.fails(*get, mine, "--force")
    assert host.tool("group_object_locate", aid="ada", object_id=id)["status"] == "pending"
    for _ in range(2):  # to ask again for the same is no error
        got = host.tool("group_object_get", aid="ada", object_id=id, dest="new.txt")
        assert got["path"] == str(host.files / "new.txt")
        host.shell(*get, host.files / "newer.txt")
    assert [(host.files / name).read_text() for name in ("notes.txt", "new.txt", "newer.txt")] == [
        "mine",
        "hers",
        "hers",
    ]


@pytest.mark.sealed
def test_a_host_drops_the_white_space_around_a_capability(host):
    host.tool("a2al_service_register", aid="bob", services=["data.names\n"])
    [found] = host.tool("a2al_discover", services=[" data.names"])["entries"]
    assert found["service"] == "data.names"


@pytest.mark.sealed
def test_a_key_given_as_a_path_is_not_repeated_by_a_tool_or_the_command(host):
    said = [
        refusal(host, "group_object_put", path=KEY_JSON),
        refusal(host, "group_object_get", object_id="0" * 64, dest=KEY_JSON),
        host.shell.fails("agents", "import", KEY_JSON),
        host.shell.fails("group", "object", "put", KEY_JSON, "--aid", "ada"),
    ]
    assert all("looks like a key" in text and KEY_HEX[:12] not in text for text in said), said
