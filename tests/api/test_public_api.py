"""What ships is promised for good, so growing these lists is a decision."""

import ast
import importlib
import importlib.metadata
import inspect
import pickle
import re
import runpy
import subprocess
import sys
import traceback
import typing
from pathlib import Path

import httpx2
import pytest

import a2al
import a2al.blocking
import a2al.core.quic

PACKAGE = Path(a2al.__file__).parent
PUBLIC = {
    "a2al": """
        AID ANYONE PUBLIC_NETWORK Node Agent Identity MasterKey WalletRequest Access AccessRules Records
        Listing Location Profile PeerStream Tunnel NodeStatus ConnectionStatus caller NatKind TurnServer
        Unreached Duplicate MailboxQuota MailboxStatus verify_signature Anyone
        Notes Chat ChatMessage Contacts Contact ContactState Inbox Message Delivery DeliveryStatus
        Event NoteReceived ChatReceived ChatUnread ContactRequested ContactChanged DeliveryChanged
        EventsTruncated DeliveryFailed InvalidInvite NotAContact NoAnswer AnswerTaken NotCancelled
        Rooms Room RoomStatus Entry Role Objects ObjectRef NotAMember ObjectUnavailable
        RoomAppended RoomMentioned RoomUnread MemberChanged
        A2ALError AccessDenied AlreadyServing AppStartupFailed BadResponse ConnectionLost DataDirInUse
        InvalidAID InvalidIdentity NodeClosed NotServing PeerNotFound PeerUnreachable StorageFailed TooLarge
    """,
    "a2al.core": """
        Instant Signer Malformed node_id is_quic decode_message Record RecordType
        Dht Send Commit SeedsWanted Found SearchEnded
        QuicEndpoint Transmit Greeted Welcomed StreamOpened StreamReady Closed
        Machine Address Path Scope SigningKey Delegation DelegationVerifier AidKind
    """,
    "a2al.core.dht": """
        AddressChanged Body ClockStepped ClockVerdictChanged Commit ContactsChanged Dht DhtMessage Echo
        Features FindNode FindValue FormerNetworks Found FoundRecord Hint Joined LeaveProgressed MailWaiting
        NodeContact Nodes NotesPosted Output Ping Pong Probe Push Pushed Record RecordPushed RecordSpec
        RecordType RecordsPublished RespondingNode SearchEnded SeedsWanted Send Store Stored StoredRecord
        Values VerifiedRecord capability_key decode_listing decode_message decode_profile encode_listing
        encode_location encode_message encode_profile verify_record
    """,
    "a2al.core.quic": """
        ADMISSION_ALLOWED ADMISSION_DENIED SERVICE_MAGIC AdmissionRequest Closed Connection Greeted Greeting
        Output PeerOverdue PunchReceived QuicEndpoint Stream StreamErrorCode StreamFault StreamOpened
        StreamReady StreamsAvailable Transmit Welcome Welcomed is_quic read_admission_request
        read_admission_result read_magic
    """,
    "a2al.core.rooms": """
        MemoryReplica RoomLink RoomSync SyncRefused SyncWrite
    """,
    "a2al.core.objects": """
        ObjectDownload ObjectHasher ObjectRefused
    """,
    "a2al.coalition": """
        open_host Host Charter Offer least_cost join Member OwnerKey Question Consent Mine
        State Seat Need Result Ask Task replay read_mirror Refused NotApproved HostFaulty ServiceUnavailable
    """,
    "a2al.httpx": "AgentTransport",
    "a2al.mcp": "open_server",
    "a2al.tasks": """
        Seller Shop Job Order Price Token Payments Facilitator USDC_ON_BASE guarded_client
        Buyer Wallet Quote Ticket Deliverable verify_deliverable verify_ledger
        Refused TaskFailed TooExpensive Unfinished NotVerified URLRefused ServiceUnavailable
    """,
    "a2al.testing": "Network run as_caller check_transport",
    "a2al.transports": "Address Transport UDPTransport StreamTransport take_stdio",
}
PUBLIC["a2al.blocking"] = PUBLIC["a2al"]
FOR_TYPE_CHECKERS = {"httpx2": httpx2, "Connection": a2al.core.quic.Connection}
REFERENCE = runpy.run_path(
    str(PACKAGE.parent / "docs" / "_ext" / "public_api.py")
)  # it chooses what is shown


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == sorted(PUBLIC[name].split())
    assert [item for item in module.__all__ if not inspect.getdoc(getattr(module, item))] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_class_or_function_names_a_public_module(name):
    module = importlib.import_module(name)
    for value in (getattr(module, item) for item in module.__all__):
        if inspect.isfunction(value) or inspect.isclass(value):
            assert value.__module__ in PUBLIC, value
            assert pickle.loads(pickle.dumps(value)) is value


def exported():
    """Every public value, by a name under which it can be imported."""
    modules = {name: importlib.import_module(name) for name in PUBLIC}
    return {f"{name}.{item}": getattr(one, item) for name, one in modules.items() for item in one.__all__}


def is_class(value):
    return inspect.isclass(value) and typing.get_origin(value) is None


def is_ours(value):
    return value.__module__.partition(".")[0] == "a2al"


def functions_of(kind, *, with_constructor):
    """The public methods and properties that a class has from us, such as `send` and `__aenter__`."""
    for name in dir(kind):
        member = inspect.getattr_static(kind, name, None)
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        is_public = with_constructor if name == "__init__" else name[0] != "_" or name.endswith("__")
        if is_public and inspect.isfunction(function) and is_ours(function):
            yield name, function


def hints_of(value):
    """Read the annotations. A quoted one may name what its module imports only for type checkers."""
    if is_class(value):
        return typing.get_type_hints(value)
    return typing.get_type_hints(value, FOR_TYPE_CHECKERS | inspect.unwrap(value).__globals__)


def types_in(hint):
    """The classes that an annotation is made of."""
    if is_class(hint):
        yield hint
    elif isinstance(hint, typing.TypeVar):
        yield from types_in([hint.__bound__, *hint.__constraints__])
    elif isinstance(hint, list):  # such as the parameters of a Callable
        for part in hint:
            yield from types_in(part)
    elif typing.get_args(hint):
        yield from types_in([typing.get_origin(hint), *typing.get_args(hint)])


def hints_shown_by(path, value):
    """Yield each place where a user meets a type through one public name, with its annotation."""
    if inspect.isfunction(value):
        yield path, list(hints_of(value).values())
    elif is_class(value):
        package, _, name = path.rpartition(".")
        # A base whose name has no underscore looks like one to catch or to subclass.
        bases = [*value.__mro__, *getattr(value, "__orig_bases__", ())]
        yield f"{path}'s bases", [base for base in bases if not re.match("_|SyncWrapper$", base.__name__)]
        for field, hint in hints_of(value).items():
            if not field.startswith("_"):
                yield f"{path}.{field}", hint
        is_constructed = REFERENCE["is_constructed"](package, name, value)
        for member, function in functions_of(value, with_constructor=is_constructed):
            yield f"{path}.{member}", list(hints_of(function).values())
    else:  # a type alias, such as an `Output` union, or a constant
        yield path, [value, type(value)]


def unimportable(public):
    """The types of ours that a user of these names meets and cannot import, each with where it is met."""
    importable = [value for value in public.values() if is_class(value)]
    return {
        f"{kind.__name__} in {place}"
        for path, value in public.items()
        for place, hint in hints_shown_by(path, value)
        for kind in types_in(hint)
        if is_ours(kind) and kind not in importable
    }


def test_every_type_in_a_public_signature_or_output_can_be_imported():
    # attrs gives a private field a parameter too. This one, `source`, is not for users.
    assert unimportable(exported()) == {"ObjectSource in a2al.ObjectRef.__init__"}


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("FormerNetworks", "dht.Dht.__init__"),
        ("Stream", "quic.Connection.open_stream"),
        ("Path", "quic.Connection.path"),
        ("RespondingNode", "dht.SearchEnded.answerers"),
        ("VerifiedRecord", "dht.verify_record"),
        ("Machine", "rooms.RoomSync's bases"),
        ("Joined", "dht.Output"),
    ],
)
def test_a_type_that_is_not_exported_is_noticed(name, place):
    public = {path: value for path, value in exported().items() if not path.endswith(f".{name}")}
    assert f"{name} in a2al.core.{place}" in unimportable(public)


def test_the_type_hints_of_public_names_can_be_read():
    """A class's quoted annotations are looked up in its `__module__`, and were written in another."""
    unreadable = set()
    for value in exported().values():
        if not (is_class(value) or inspect.isfunction(value)):
            continue
        members = dict(functions_of(value, with_constructor=False)) if is_class(value) else {}
        for one in [value, *members.values()]:
            try:
                typing.get_type_hints(one)
            except NameError:
                unreadable.add(one.__qualname__)
    assert unreadable == {"Agent.fetch", "Agent.http_client"}  # httpx2 is imported only when it is first used


def test_a_traceback_shows_the_public_name():
    error = a2al.PeerNotFound("gone", a2al.Identity.generate().aid)
    assert traceback.format_exception_only(error) == ["a2al.PeerNotFound: gone\n"]
    assert a2al.blocking.Node.__module__ == "a2al.blocking"


def test_the_version_is_that_of_the_installed_package():
    assert a2al.__version__ == importlib.metadata.version("a2al-node")


def test_the_docs_name_every_public_name_of_the_package():
    pages = (PACKAGE.parent / "docs").rglob("*.md")
    docs = "".join(page.read_text(encoding="utf-8") for page in pages)
    kinds = "Node Agent Access Records Notes Chat ChatMessage Contacts Contact Inbox Message Delivery"
    kinds += " Rooms Room RoomStatus Entry Objects ObjectRef"
    members = [name for kind in kinds.split() for name in vars(getattr(a2al, kind))]
    assert [name for name in [*a2al.__all__, *members] if name[0] != "_" and name not in docs] == []


@pytest.mark.parametrize("package", ["a2al", "a2al.blocking"])
def test_classes_are_final_and_errors_are_one_tree(package):
    module = importlib.import_module(package)
    for kind in filter(inspect.isclass, (getattr(module, name) for name in module.__all__)):
        assert issubclass(kind, a2al.A2ALError) if issubclass(kind, Exception) else kind.__final__, kind


def test_errors_survive_pickling():
    peer = a2al.Identity.generate().aid
    denied, large = pickle.loads(pickle.dumps([a2al.AccessDenied("no", peer), a2al.TooLarge("big", 2, 1)]))
    assert (str(denied), denied.peer, str(large), large.size, large.limit) == ("no", peer, "big", 2, 1)
    late = pickle.loads(pickle.dumps(a2al.NoAnswer("late", "an id")))
    assert (str(late), late.id) == ("late", "an id")


def test_the_core_has_nothing_async():
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in (PACKAGE / "core").rglob("*.py")]
    assert trees
    assert not any(isinstance(node, ast.AsyncFunctionDef) for tree in trees for node in ast.walk(tree))


def test_every_module_and_class_says_what_it_is():
    """A model of a seller's OpenAPI document has a comment above it, since a docstring would be served."""
    silent = []
    for path in PACKAGE.rglob("*.py"):
        source = path.read_text(encoding="utf-8")
        tree, lines = ast.parse(source), source.splitlines()
        if not ast.get_docstring(tree):
            silent.append(str(path))
        for node in ast.walk(tree):
            if isinstance(node, ast.ClassDef) and not ast.get_docstring(node):
                has_comment = path.parent.name == "tasks" and lines[node.lineno - 2].startswith("# ")
                if not has_comment:
                    silent.append(f"{path}: {node.name}")
    assert silent == []


def test_no_annotation_names_a_member_of_its_own_class():
    """From Python 3.14, `def list(self) -> list[Room]` subscripts the method, and so raises when read."""
    trees = [ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")]
    kinds = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    assert kinds
    for kind in kinds:
        methods = [one for one in kind.body if isinstance(one, ast.FunctionDef | ast.AsyncFunctionDef)]
        fields = [one for one in kind.body if isinstance(one, ast.AnnAssign)]
        parameters = [one for method in methods for one in ast.walk(method.args) if isinstance(one, ast.arg)]
        hints = [one.returns for one in methods] + [one.annotation for one in fields + parameters]
        named = {one.id for hint in hints if hint for one in ast.walk(hint) if isinstance(one, ast.Name)}
        members = {one.name for one in methods} | {one.target.id for one in fields}
        assert named & members == set(), kind.name


def test_importing_loads_nothing_rarely_used_and_sets_up_no_logging():
    program = (
        "import sys, logging, a2al;"
        "print([m for m in ('trio', 'httpx', 'httpx2', 'dns', 'Crypto', 'ifaddr', 'psutil', 'a2al.blocking',"
        " 'a2al._host', 'mcp', 'click', 'pydantic', 'pydantic_core', 'starlette', 'fastapi', 'opentelemetry')"
        " if m in sys.modules],"
        "logging.root.handlers + logging.getLogger('a2al').handlers)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[] []\n"
