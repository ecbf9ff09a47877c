"""The web page, in Chromium. It is of the host `here`, and its agent's peers are on the host `there`."""

import base64
import itertools
import re
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect, sync_playwright

import a2al
from tests.support.hosted import eventually, hosted
from tests.support.netns import is_sealed

pytestmark = pytest.mark.chromium

TIMEOUT_MS = 30_000
FLAGS = ["--disable-gpu", "--disable-quic"]  # Playwright turns off the background networking itself
MARKUP = "<img src=x onerror=alert(1)><i>é</i>"
CONTENT = b"<script>alert(1)</script>\xff" * 4000
GONE_MID_READ = ["status of 404", "status of 422"]
NUMBERS = itertools.count()
AGENTS_PAGE = b"""<!doctype html><body><script>
const outcome = async (run) => { try { await run(); return "reached"; } catch { return "kept out"; } };
Promise.all([
  () => fetch("/agents").then((response) => response.json()),
  () => fetch("/agents/%b", {method: "DELETE", headers: {"content-type": "application/json"}}),
  () => sessionStorage.length,
  () => opener.document,
].map(outcome)).then((outcomes) => document.body.append(`${origin}: ${outcomes.join(", ")}`));
</script>"""


@pytest.fixture(scope="module")
def tab():
    """One for all the tests, since opening one takes longer than most of them do."""
    assert is_sealed(), "Chromium must run in a namespace that has only loopback"
    expect.set_options(timeout=TIMEOUT_MS)
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS) as browser,
    ):
        context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
        context.set_default_timeout(TIMEOUT_MS)
        yield context.new_page()


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    with hosted(tmp_path_factory.mktemp("here") / "data") as api:
        yield api


@pytest.fixture(scope="module")
def there(tmp_path_factory, here):
    with hosted(tmp_path_factory.mktemp("there") / "data", "--bootstrap", here.address) as api:
        yield api


@contextmanager
def watched(page, api):
    """Nothing may leave the host's origin, and the console may have no error that is not `page.expected`."""
    errors, urls = [], []
    listeners = {
        "request": lambda request: urls.append(request.url),
        "console": lambda message: message.type == "error" and errors.append(message.text),
        "pageerror": lambda error: errors.append(str(error)),
        "dialog": lambda one: one.accept() if one.type == "confirm" else errors.append(one.message),
    }
    page.expected, page.urls = [], urls
    for event, listener in listeners.items():
        page.on(event, listener)
    try:
        yield page
        assert_only_text(page)
    finally:
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
        page.goto("about:blank")
    assert [url for url in urls if not url.removeprefix("blob:").startswith(f"{api.url}/")] == []
    assert [error for error in errors if not any(part in error for part in page.expected)] == []


@pytest.fixture
def page(tab, here):
    tab.set_viewport_size({"width": 1280, "height": 720})
    with watched(tab, here):
        yield tab


@pytest.fixture
def pair(here, there):
    """An agent on each host, whose names are markup."""
    name = f"<i>{next(NUMBERS)}</i>"
    return SimpleNamespace(me=here.agent(f"me {name}"), peer=there.agent(name), peer_name=name)


def assert_only_text(page):
    assert page.locator("main img, main script, body i").count() == 0


def press(scope, name):
    scope.get_by_role("button", name=name, exact=True).click()


def submit(scope, values):
    """Type into the fields with these labels, and press Enter in the last."""
    for label, value in values.items():
        (control := scope.get_by_role("textbox", name=label, exact=True)).fill(value)
    control.press("Enter")


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def download(page, name):
    with page.expect_download() as started:
        press(page, name)
    return started.value


def attach(page, name):
    with page.expect_file_chooser() as chooser:
        press(page, "Attach")
    chooser.value.set_files({"name": name, "mimeType": "text/html", "buffer": CONTENT})
    press(page, "Send")


def in_base64(data):
    return base64.b64encode(data).decode()


def put(api, aid, name):
    return api.tool("group_object_put", aid=aid, body_base64=in_base64(CONTENT), name=name)["object_id"]


def test_its_files_have_a_strict_policy(here):
    for path, kind in ("/", "text/html"), ("/page/static/main.js", "text/javascript"):
        headers = here.get(path).headers
        policy = headers["content-security-policy"]
        assert headers["content-type"].startswith(kind) and headers["x-content-type-options"] == "nosniff"
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "trusted-types 'none'" in policy and "unsafe" not in policy
    for name in "missing.js", "..%2Fpage.py":
        assert here.get(f"/page/static/{name}").status_code == 404


def test_status_follows_paths_and_every_view_fits_a_phone(page, here, there, pair):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{here.url}/#/status/{pair.me}")
    expect(page.get_by_text("This node has no seeds")).to_be_visible()
    expect(region(page, "This node")).to_contain_text(here.address)
    there.tool("chat_request", aid=pair.peer, peer=pair.me, note="w" * 80)
    paths = region(page, "Paths to peers").get_by_role("listitem")
    expect(paths.filter(has=page.get_by_title(pair.peer)).first).to_contain_text("direct")
    for view in "Agents", "Discover", "Inbox", "Chat", "Rooms", "Access", "Status":
        page.get_by_role("navigation").get_by_role("link", name=view).press("Enter")
        expect(page.get_by_role("heading", level=1)).to_have_text(view)
        assert page.locator("main").evaluate("main => main.scrollWidth") == 390
        assert_only_text(page)


def test_an_agent_is_made_once_its_key_is_saved_and_can_be_listed(page, here, there):
    page.goto(f"{here.url}/#/agents")
    submit(page, {"Name": "<i>translator</i>"})
    expect(page.get_by_role("button", name="Create agent")).to_be_disabled()
    aid = str(a2al.MasterKey.load(download(page, "Save master key").path()).aid)
    press(page, "Create agent")
    expect(page.get_by_label("Acting as")).to_have_value(aid)
    assert str(a2al.MasterKey.load(here.folder / "master-keys" / f"{aid}.json").aid) == aid
    press(row := region(page, "On this node").get_by_role("listitem").filter(has_text=aid), "Copy AID")
    assert row.locator("code").bounding_box()["height"] < 30  # one line
    expect(page.get_by_text("Copied.")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == aid

    page.get_by_text("Change the service").click()
    submit(page, {"Address, or empty for none": "127.0.0.1:8080"})
    expect(region(page, "TCP service")).to_contain_text("Nobody can reach it yet. Change who can call")
    assert here.rest("GET", f"/agents/{aid}/acl")["default"] == "deny"

    page.get_by_text("Add a listing").click()
    submit(page, {"Capability": "lang.translate", "What it does (optional)": MARKUP})
    expect(region(page, "Listings").get_by_role("list")).to_contain_text(MARKUP)
    assert eventually(lambda: there.tool("a2al_discover", services=["lang.translate"])["entries"])
    press(page, "Withdraw lang.translate")
    expect(region(page, "Listings")).to_contain_text("0 public listings")
    page.expected += GONE_MID_READ
    press(row, "Remove <i>translator</i>")
    expect(row).to_have_count(0)


def test_an_agent_is_discovered_and_its_page_cannot_reach_the_api(page, here, there, pair):
    class Service(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(200)
            self.send_header("content-type", "text/html")
            self.end_headers()
            self.wfile.write(AGENTS_PAGE % pair.me.encode())

    listing = {"services": ["code.review"], "name": MARKUP, "brief": MARKUP, "protocols": ["http"]}
    there.tool("a2al_service_register", aid=pair.peer, tags=["<i>go</i>"], **listing)
    page.goto(f"{here.url}/#/discover/{pair.me}")
    submit(page, {"Capability": "nobody.does"})
    expect(found := region(page, "By capability")).to_contain_text("No agent lists that")
    submit(page, {"Capability": "code.review"})
    expect(found).to_contain_text(f"{MARKUP}{MARKUP}{pair.peer}")
    submit(page, {"AID": pair.peer})
    expect(region(page, "By address")).to_contain_text(there.address)

    with ThreadingHTTPServer(("127.0.0.1", 0), Service) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        there.rest(
            "PATCH", f"/agents/{pair.peer}", service_tcp=f"127.0.0.1:{server.server_port}", public=True
        )
        with page.context.expect_page() as opened:
            found.get_by_role("link", name="Open its page").click()
        with opened.value as theirs:
            expect(theirs.locator("body")).to_have_text("null: kept out, kept out, kept out, kept out")
        server.shutdown()
    assert here.get(f"/agents/{pair.me}").is_success


def test_notes_stay_until_they_are_marked_done(page, here, there, pair):
    page.goto(f"{here.url}/#/inbox/{pair.me}")
    expect(waiting := region(page, "Waiting")).to_contain_text("No notes are waiting")
    (draft := page.get_by_role("textbox", name="Note")).fill("Grüße")
    for body, kind in (MARKUP.encode(), 3), (b"\xff", 7), (b"null", 16):
        note = {"recipient": pair.me, "body_base64": in_base64(body), "msg_type": kind}
        there.tool("a2al_mailbox_send", aid=pair.peer, **note)
    expect(notes := waiting.get_by_role("listitem")).to_contain_text([MARKUP, "1 byte, not text", "null"])
    assert_only_text(page)
    expect(draft).to_be_focused()
    assert len(here.tool("a2al_mailbox_list", aid=pair.me)["messages"]) == 3

    press(notes.first, "Reply")
    press(page, "Send note")
    [answer] = eventually(lambda: there.tool("a2al_mailbox_list", aid=pair.peer)["messages"])
    assert base64.b64decode(answer["body_base64"]).decode() == "Grüße"
    invite = there.rest("POST", f"/mcp/call?messaging={pair.peer}", tool="generate_invite")["invite"]
    here.rest("POST", f"/mcp/call?messaging={pair.me}", tool="add_contact", args={"invite": invite})
    expect(draft).to_be_empty()
    submit(page, {"Note": "By name", "To (AID or contact's name)": "nobody"})
    expect(region(page, "Write a note").get_by_role("alert")).to_contain_text("No contact has that name")
    submit(page, {"To (AID or contact's name)": pair.peer_name})
    eventually(lambda: len(there.tool("a2al_mailbox_list", aid=pair.peer)["messages"]) == 2)
    press(notes.first, "Mark done")
    expect(notes).to_have_count(2)
    assert [one["msg_type"] for one in here.tool("a2al_mailbox_list", aid=pair.me)["messages"]] == [7, 16]


def test_chat_from_a_request_to_files(page, here, there, pair):
    def theirs():
        return there.tool("chat_read", aid=pair.peer, peer=pair.me)["entries"]

    page.goto(f"{here.url}/#/chat/{pair.me}")
    expect(page.get_by_text("No contacts yet")).to_be_visible()
    there.tool("chat_request", aid=pair.peer, peer=pair.me, note=MARKUP)
    expect(page.get_by_role("list", name="Requests")).to_contain_text(MARKUP)
    assert_only_text(page)
    press(page, "Accept")
    submit(page, {"Message": MARKUP})
    expect(log := page.get_by_role("log")).to_contain_text(f"delivered{MARKUP}")
    attach(page, "ours.html")
    [sent] = eventually(lambda: theirs()[1:])
    assert there.get(f"/agents/{pair.peer}/cas/{sent['ref']}").content == CONTENT

    file = put(there, pair.peer, "theirs.html")
    there.tool("chat_send", aid=pair.peer, peer=pair.me, text=MARKUP, object_id=file)
    saved = download(page, "Download theirs.html")
    assert (saved.suggested_filename, saved.path().read_bytes()) == ("theirs.html", CONTENT)
    expect(log.get_by_role("listitem").last).to_contain_text(MARKUP)
    assert here.tool("chat_contacts", aid=pair.me)["unread"] == 1
    there.tool("chat_send", aid=pair.peer, peer=pair.me, text="\u202eevil \u05d0\u05d1\u200f!")
    expect(log.get_by_role("listitem").last).to_contain_text("\\u202eevil \u05d0\u05d1\u200f!")
    press(page, "Mark read")
    eventually(lambda: here.tool("chat_contacts", aid=pair.me)["unread"] == 0)

    page.expected.append("status of 400")
    submit(page, {"Message": (too_long := "x" * 20_000)})
    expect(region(page, "Conversation").get_by_role("alert")).to_contain_text("bytes")
    expect(page.get_by_role("textbox", name="Message")).to_have_value(too_long)


def test_news_keeps_the_draft_and_the_place_in_a_long_chat(page, here, there, pair):
    def say(text):
        there.tool("chat_send", aid=pair.peer, peer=pair.me, text=text)

    invite = there.rest("POST", f"/mcp/call?messaging={pair.peer}", tool="generate_invite")["invite"]
    page.goto(f"{here.url}/#/chat/{pair.me}")
    page.get_by_text("Use an invite").click()
    submit(page, {"Invite": invite})
    expect(region(page, "Conversation").get_by_role("heading")).to_have_text(pair.peer_name)
    eventually(lambda: there.tool("chat_contacts", aid=pair.peer)["friends"])
    address = page.url
    page.goto("about:blank")
    for number in range(105):
        say(f"line {number}.")
    page.goto(address)
    expect(page.get_by_text("line 104.")).to_be_in_viewport()
    say("followed")
    expect(page.get_by_text("followed")).to_be_in_viewport()

    press(page, "Show earlier")
    expect(page.get_by_text("line 0.")).to_be_attached()
    expect(reading := page.get_by_text("line 6.")).to_be_in_viewport()
    (draft := page.get_by_role("textbox", name="Message")).fill("half a thought")
    place = reading.bounding_box()
    say("not followed")
    expect(page.get_by_text("not followed")).to_be_attached()
    assert reading.bounding_box() == place
    expect(draft).to_be_focused()
    expect(draft).to_have_value("half a thought")


def test_a_room_of_ours_with_files(page, here, there, pair):
    page.goto(f"{here.url}/#/rooms/{pair.me}")
    page.get_by_text("New room").click()
    submit(page, {"Title": MARKUP})
    expect(region(page, "Room").get_by_role("heading")).to_have_text(MARKUP)
    page.get_by_text("Members and invitations").click()
    submit(page, {"AID to invite": pair.peer})
    expect(page.get_by_role("list", name="Members").get_by_role("listitem")).to_have_count(2)
    press(page, "Copy link")
    expect(page.get_by_text("Copied.")).to_be_visible()
    link = page.evaluate("navigator.clipboard.readText()")
    room = {"aid": pair.peer, "group_id": there.tool("group_join", aid=pair.peer, link=link)["group_id"]}

    attach(page, "a & b.html")
    [entry] = eventually(lambda: there.tool("group_read", **room, kind="file")["entries"])
    assert entry["file"]["name"] == "a & b.html"
    assert there.get(f"/agents/{pair.peer}/cas/{entry['ref']}").content == CONTENT
    press(page, "Withdraw")
    expect(log := page.get_by_role("log")).to_contain_text("Withdrawn")
    there.tool("group_append", **room, text=MARKUP, kind="<i>task</i>")
    expect(log).to_contain_text(re.compile(f"<i>task</i>.*{re.escape(MARKUP)}"))


def test_a_room_of_theirs_is_joined_by_invitation(page, here, there, pair):
    made = there.tool("group_create", aid=pair.peer, title=MARKUP)
    room = {"aid": pair.peer, "group_id": made["group_id"]}
    there.tool("group_append", **room, ref=put(there, pair.peer, "minutes.html"))
    page.goto(f"{here.url}/#/rooms/{pair.me}")
    page.get_by_text("Join by link").click()
    submit(page, {"Link": made["link"]})
    expect(page.get_by_role("main").get_by_role("alert")).to_be_visible()

    there.tool("group_invite", **room, target_aid=pair.me)
    page.get_by_role("link", name="Inbox 1").click()
    expect(region(page, "Waiting")).to_contain_text(f"Invites you to the room {MARKUP}")
    assert_only_text(page)
    press(page, "Join room")
    assert download(page, "Download minutes.html").path().read_bytes() == CONTENT
    submit(page, {"Message": "Here."})
    [entry] = eventually(lambda: there.tool("group_read", **room, author=pair.me, kind="msg")["entries"])
    assert entry["text"] == "Here."
    page.get_by_text("Members and invitations").click()
    expect(page.get_by_text("creator or an admin can invite")).to_be_visible()
    again = in_base64(b'{"link": "%b"}' % made["link"].encode())
    there.tool("a2al_mailbox_send", aid=pair.peer, recipient=pair.me, body_base64=again, msg_type=16)
    page.get_by_role("link", name="Inbox 1").click()
    press(page, "Open room")
    page.expected += GONE_MID_READ
    press(page, "Leave room")
    expect(page.get_by_role("textbox", name="Message")).to_be_hidden()


def test_a_second_note_to_the_same_peer_is_addressed(page, here, pair):
    page.goto(f"{here.url}/#/discover/{pair.me}")
    submit(page, {"AID": (peer := here.agent())})
    for _ in range(2):
        page.get_by_role("link", name="Write a note").click()
        expect(recipient := page.get_by_label("To (AID or")).to_have_value(peer)
        recipient.clear()  # as sending does
        page.get_by_role("link", name="Discover").click()


def test_what_cannot_be_sent_comes_back_in_order_with_the_cause(page, here, pair, tmp_path):
    page.expected += ["net::ERR_", "status of 400"]
    page.goto(f"{here.url}/#/rooms/{pair.me}/{here.tool('group_create', aid=pair.me)['group_id']}")
    (path := tmp_path / "moved.txt").write_text("soon gone")
    page.locator("input[type=file]").set_input_files(path)
    path.unlink()
    press(page, "Send")
    expect(region(page, "Room").get_by_role("alert")).to_contain_text("moved.txt cannot be read")
    press(page, "Remove moved.txt")
    both_at_once = (
        "(input, texts) => texts.forEach((text) => { input.value = text; input.form.requestSubmit(); })"
    )
    (draft := page.get_by_role("textbox", name="Message")).evaluate(both_at_once, ["a" * 3000, "b" * 3000])
    expect(draft).to_have_value(re.compile("^a+\\nb+$"))


def test_access_rules_and_a_refusal(page, here, pair):
    page.goto(f"{here.url}/#/access/{pair.me}")
    press(page, "Open to anyone")
    press(page, "Close")
    expect(region(page, "By default")).to_contain_text("Closed")
    submit(page, {"AID to allow": pair.peer})
    expect(region(page, "Allowed")).to_contain_text(pair.peer)
    page.expected.append("status of 400")
    submit(page, {"AID to deny": pair.peer})
    expect(refusal := region(page, "Denied").get_by_role("alert")).to_contain_text("Delete that entry first")
    press(page, f"Remove {pair.peer}")
    expect(region(page, "Allowed")).to_contain_text("Nobody")
    press(page, "Deny")
    expect(region(page, "Denied").get_by_role("list")).to_contain_text(pair.peer)
    expect(refusal).to_be_hidden()
    submit(page, {"New secret": "open sesame"})
    expect(region(page, "Secret")).to_contain_text("A secret is set")
    rules = here.rest("GET", f"/agents/{pair.me}/acl")
    assert (rules["default"], rules["deny"][0]["aid"]) == ("deny", pair.peer)
    assert [one.get("secret_set") for one in rules["allow"]] == [True]


def assert_says_it_is_unheard(page, api, aid):
    """For a host with no peers."""
    api.tool("a2al_service_register", aid=aid, services=["t.unheard"])
    page.get_by_role("navigation").get_by_role("link", name="Agents").click()
    expect(region(page, "On this node")).to_contain_text("not yet published")
    expect(region(page, "Listings")).to_contain_text("nobody can find them yet")
    page.get_by_role("navigation").get_by_role("link", name="Discover").click()
    submit(page, {"Capability": "t.other"})
    expect(page.get_by_text("nobody else was asked")).to_be_visible()


def test_with_a_token_and_across_a_restart(tab, tmp_path):
    @contextmanager
    def locked(*flags):
        with hosted(tmp_path / "data", *flags) as api:
            assert api.get("/agents").status_code == 401  # the second time, because it is remembered
            api.headers["authorization"] = f"Bearer {api.token}"
            yield api

    # A page of its own, since a clock cannot be taken out again.
    with locked("--require-token") as first, tab.context.browser.new_page() as page, watched(page, first):
        page.expected += ["status of 401", "net::ERR_"]
        page.clock.install()
        page.clock.pause_at("2100-01-01")  # with its timers stopped, only the stream can bring news
        page.goto(f"{first.url}/#/rooms")
        submit(page, {"Token": "wrong"})
        expect(page.get_by_text("not this host's token")).to_be_visible()
        submit(page, {"Token": first.token})
        expect(page.get_by_text("no agents yet")).to_be_visible()
        me = first.agent("archivist")
        room = {"aid": me, "group_id": first.tool("group_create", aid=me, title="Archive")["group_id"]}
        page.get_by_role("link", name="Archive").click()
        attach(page, "kept.html")
        assert download(page, "Download kept.html").path().read_bytes() == CONTENT
        (draft := page.get_by_role("textbox", name="Message")).fill("half a thought")

        page.clock.resume()
        first.process.terminate()
        expect(gone := page.get_by_text("The host does not answer")).to_be_visible()
        first.process.wait()
        with locked("--api-addr", first.url.removeprefix("http://")) as second:
            second.tool("group_append", **room, text="Back again.")
            expect(page.get_by_role("log")).to_contain_text("Back again.")
            expect(gone).to_be_hidden()
            expect(draft).to_have_value("half a thought")
            assert_says_it_is_unheard(page, second, me)
        assert not any(first.token in url for url in page.urls)
