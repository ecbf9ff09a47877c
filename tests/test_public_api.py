"""What ships is promised for good, so growing these lists is a decision."""

import ast
import importlib
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import a2al

PACKAGE = Path(a2al.__file__).parent
PUBLIC = {
    "a2al": """
        AID ANYONE PUBLIC_NETWORK Node Agent Identity MasterKey WalletRequest Access AccessRules Records
        Listing Location Profile PeerStream Tunnel NodeStatus ConnectionStatus caller
        Notes Chat ChatMessage Contacts Contact ContactState Inbox Message Delivery DeliveryStatus
        Event NoteReceived ChatReceived ChatUnread ContactRequested ContactChanged DeliveryChanged
        EventsTruncated DeliveryFailed InvalidInvite NotAContact
        Rooms Room RoomStatus Entry Role Objects ObjectRef NotAMember ObjectUnavailable
        RoomAppended RoomMentioned RoomUnread MemberChanged
        A2ALError AccessDenied AlreadyServing AppStartupFailed BadResponse ConnectionLost DataDirInUse
        InvalidAID InvalidIdentity NodeClosed NotServing PeerNotFound PeerUnreachable StorageFailed TooLarge
    """,
    "a2al.core": """
        Instant Signer Malformed node_id is_quic decode_message Record RecordType
        Dht Send Commit SeedsWanted Found SearchEnded
        QuicEndpoint Transmit Greeted Welcomed StreamOpened StreamReady Closed
    """,
    "a2al.testing": "Network run",
    "a2al.transports": "Transport UDPTransport",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert [item for item in module.__all__ if not inspect.getdoc(getattr(module, item))] == []


def test_the_docs_name_every_public_name_of_the_package():
    docs = "".join(page.read_text(encoding="utf-8") for page in Path(__file__).parents[1].glob("docs/*.md"))
    kinds = "Node Agent Access Records Notes Chat ChatMessage Contacts Contact Inbox Message Delivery"
    kinds += " Rooms Room RoomStatus Entry Objects ObjectRef"
    members = [name for kind in kinds.split() for name in vars(getattr(a2al, kind))]
    assert [name for name in [*a2al.__all__, *members] if name[0] != "_" and name not in docs] == []


def test_classes_are_final_and_errors_are_one_tree():
    for kind in filter(inspect.isclass, (getattr(a2al, name) for name in a2al.__all__)):
        assert issubclass(kind, a2al.A2ALError) if issubclass(kind, Exception) else kind.__final__, kind


def test_errors_survive_pickling():
    peer = a2al.Identity.generate().aid
    denied, large = pickle.loads(pickle.dumps([a2al.AccessDenied("no", peer), a2al.TooLarge("big", 2, 1)]))
    assert (str(denied), denied.peer, str(large), large.size, large.limit) == ("no", peer, "big", 2, 1)


def test_the_core_has_nothing_async():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in (PACKAGE / "core").rglob("*.py")]
    assert trees
    assert not any(isinstance(node, ast.AsyncFunctionDef) for tree in trees for node in ast.walk(tree))


def test_importing_loads_nothing_rarely_used_and_sets_up_no_logging():
    program = (
        "import sys, logging, a2al;"
        "print([m for m in ('trio', 'httpx2', 'dns', 'Crypto', 'ifaddr') if m in sys.modules],"
        "logging.root.handlers + logging.getLogger('a2al').handlers)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[] []\n"
