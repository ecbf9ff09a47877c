"""Every public value works with pydantic, FastAPI and LangGraph, and no other public class is serialised.

A class of `a2al.__all__` is taken to be a value unless `NOT_VALUES` names it, and its example is made from
its annotations. So a new class or field is tested with no change here.
"""

import enum
import importlib
import json
import pickle
import subprocess
import sys
import typing
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any

import cbor2
import jsonschema
import pydantic
import pytest
from fastapi import Body, FastAPI
from fastapi.encoders import jsonable_encoder
from fastapi.testclient import TestClient

import a2al
import a2al.blocking
import a2al.coalition
import a2al.core.dht
from a2al import AID
from tests.api.test_public_api import PUBLIC
from tests.support.agents import echo, pair
from tests.support.sharing import shared_stage

NOT_VALUES = """
    Identity MasterKey WalletRequest TurnServer
    Node Agent Access Records Notes Chat Contacts Inbox Message Delivery Rooms Room Objects PeerStream
""".split()  # noqa: SIM905
CLASSES = [one for one in map(vars(a2al).get, a2al.__all__) if isinstance(one, type)]
VALUES = [kind for kind in CLASSES if not issubclass(kind, Exception) and kind.__name__ not in NOT_VALUES]
TEXT = "0x0Fb87cC8cA0dd7143bc362Bd58C6B74c435fb63C"
PEER = AID(TEXT)
TURN_SERVER = a2al.TurnServer("turn:192.0.2.7", secret="horse")
FEATURES = ["access", "records", "notes", "contacts", "inbox", "rooms", "objects"]
SIMPLE_EXAMPLES = {
    AID: PEER,
    a2al.ObjectRef: a2al.ObjectRef("ab" * 32, "a.txt", 3),
    str: " Grüße ",
    bytes: b"\xff\xfe\x00",
    int: 7,
    float: 1.5,
    bool: True,
    Any: ["text", 1, 2.5, False],
}


def example(hint):
    """Make a value of this type in which no field is empty."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if hint in SIMPLE_EXAMPLES:
        return SIMPLE_EXAMPLES[hint]
    if origin is typing.Literal:
        return parts[-1]
    if origin in (UnionType, typing.Union):
        return example(next(part for part in parts if part is not NoneType))
    if origin is dict:
        return {example(parts[0]): example(parts[1])}
    if origin:
        return origin([example(parts[0])])
    if issubclass(hint, enum.Enum):
        return list(hint)[-1]
    return hint(**{name: example(part) for name, part in typing.get_type_hints(hint).items()})


EXAMPLES = {kind.__name__: example(kind) for kind in VALUES}
EVENTS = [example(kind) for kind in typing.get_args(a2al.Event)]
Everything = pydantic.create_model(
    "Everything", __module__=__name__, events=list[a2al.Event], **{kind.__name__: kind for kind in VALUES}
)
EVERYTHING = Everything(events=EVENTS, **EXAMPLES)
AS_JSON = json.loads(EVERYTHING.model_dump_json())


def assert_same(found, expected):
    """By `repr` too, since a member of a `StrEnum` equals its text."""
    assert found == expected
    assert repr(found) == repr(expected)


@pytest.mark.parametrize("strict", [False, True])
def test_values_come_back_from_json(strict):
    assert_same(Everything.model_validate_json(json.dumps(AS_JSON), strict=strict), EVERYTHING)


def test_values_come_back_from_python_objects_and_pickles():
    assert_same(dict(EVERYTHING), {"events": EVENTS, **EXAMPLES})
    assert_same(Everything.model_validate(dict(EVERYTHING), strict=True), EVERYTHING)
    assert_same(Everything.model_validate(EVERYTHING.model_dump()), EVERYTHING)
    assert_same(Everything.model_validate(AS_JSON), EVERYTHING)
    assert_same(pickle.loads(pickle.dumps(EXAMPLES)), EXAMPLES)


def test_the_json_form_is_the_documented_one():
    assert AS_JSON["AID"] == TEXT
    assert AS_JSON["ObjectRef"] == {"id": "ab" * 32, "name": "a.txt", "size": 3}
    assert AS_JSON["ChatUnread"] == {"type": "ChatUnread", "seq": 7, "peer": TEXT, "unread": 7}
    assert AS_JSON["Entry"]["body"] == "//4A"
    assert AS_JSON["RoomStatus"]["entries_at"] == {TEXT: 7}


@pytest.mark.parametrize("mode", ["validation", "serialization"])
def test_the_json_schema_describes_the_json(mode):
    schema = Everything.model_json_schema(mode=mode)
    validator = jsonschema.Draft202012Validator(schema)
    validator.validate(AS_JSON)
    assert not any(validator.is_valid(AS_JSON | {name: 7}) for name in EXAMPLES)
    assert schema["$defs"]["Listing"]["required"] == ["aid", "capability"]


@pytest.mark.parametrize(
    ("kind", "given", "complaint"),
    [
        (AID, TEXT.replace("F", "f"), "checksum"),
        (AID, 7, "text|string"),
        (a2al.ObjectRef, {"id": "abc"}, "64 hex digits"),
        (a2al.Listing, {"aid": TEXT}, "capability"),
        (a2al.Profile, {"aid": TEXT, "card_hash": "not Base64"}, "base64"),
        (a2al.Event, {"seq": 1, "peer": TEXT, "room": "r", "entry": "e"}, "type"),
    ],
)
def test_bad_input_is_a_validation_error(kind, given, complaint):
    adapter = pydantic.TypeAdapter(kind)
    with pytest.raises(pydantic.ValidationError, match=complaint):
        adapter.validate_python(given)
    with pytest.raises(pydantic.ValidationError, match=complaint):
        adapter.validate_json(json.dumps(given))


def test_a_files_name_is_made_safe_when_it_is_validated():
    ref = pydantic.TypeAdapter(a2al.ObjectRef).validate_python({"id": "ab" * 32, "name": "../../passwd"})
    assert ref.name == "passwd"


def test_values_follow_pydantics_unions_and_options():
    class Model(pydantic.BaseModel, str_strip_whitespace=True):
        mixed: list[AID | a2al.ObjectRef | int]
        scores: dict[AID, int]
        listing: a2al.Listing
        anything: Any

    ref, listing = EXAMPLES["ObjectRef"], EXAMPLES["Listing"]
    model = Model(mixed=[TEXT, ref, 7], scores={TEXT.lower(): 1}, listing=AS_JSON["Listing"], anything=PEER)
    expected = {"mixed": [TEXT, AS_JSON["ObjectRef"], 7], "scores": {TEXT: 1}, "anything": TEXT}
    assert (model.scores, model.listing) == ({PEER: 1}, listing)
    assert json.loads(model.model_dump_json(exclude={"listing"})) == expected
    assert model.model_dump(include={"listing": {"aid"}}) == {"listing": {"aid": PEER}}
    assert model.model_dump()["anything"] == PEER
    assert json.loads(EVERYTHING.model_dump_json(serialize_as_any=True)) == AS_JSON


def listing_with_odd_meta():
    """A peer may publish any CBOR as its `meta`."""
    odd = [b"\xff", float("inf"), cbor2.undefined, cbor2.CBORSimpleValue(9), {1: -(2**64)}]
    return a2al.core.dht.decode_listing(PEER, cbor2.dumps({2: "demo", 7: {"odd": odd}}))


def test_no_peers_meta_fails_to_become_json():
    assert jsonable_encoder(listing_with_odd_meta())["meta"] == {
        "odd": ["/w==", None, None, None, {"1": -(2.0**64)}]
    }


@pytest.mark.parametrize("annotation", [None, Any, dict, Everything], ids=str)
def test_a_route_returns_values_inside_a_dict_and_a_list(annotation):
    app = FastAPI()
    app.get("/", response_model=annotation)(lambda: {"events": EVENTS, **EXAMPLES})
    assert TestClient(app).get("/").json() == AS_JSON


@pytest.mark.parametrize("is_annotated", [False, True])
def test_a_route_returns_each_value(is_annotated):
    def route_of(value):
        return lambda: value

    app = FastAPI()
    for name, value in EXAMPLES.items():
        app.get(f"/{name}", response_model=type(value) if is_annotated else None)(route_of(value))
    with TestClient(app) as client:
        assert {name: client.get(f"/{name}").json() for name in EXAMPLES} == {
            name: AS_JSON[name] for name in EXAMPLES
        }


def test_no_package_of_ours_changes_how_fastapi_encodes_other_objects():
    for name in PUBLIC:
        importlib.import_module(name)
    assert jsonable_encoder(SimpleNamespace(size=1)) == {"size": 1}


def test_without_langgraph_no_value_passes_for_a_named_tuple(monkeypatch):
    monkeypatch.delitem(sys.modules, "langgraph", raising=False)
    assert [name for name, value in EXAMPLES.items() if hasattr(value, "_asdict")] == []


def test_a_route_takes_values_and_describes_them():
    app = FastAPI()

    @app.post("/{aid}")
    async def route(aid: AID, other: AID, event: Annotated[a2al.Event, Body()]):
        return {aid: [other == PEER, type(event).__name__]}

    client, event = TestClient(app), AS_JSON["RoomMentioned"]
    assert client.post(f"/{TEXT.lower()}?other={TEXT}", json=event).json() == {TEXT: [True, "RoomMentioned"]}
    refused = client.post(f"/bob?other={TEXT}", json=event)
    assert refused.status_code == 422 and "not an AID" in refused.text
    parameters = app.openapi()["paths"]["/{aid}"]["post"]["parameters"]
    assert [(one["in"], one["schema"]["type"]) for one in parameters] == [
        ("path", "string"),
        ("query", "string"),
    ]
    assert "RoomMentioned" in app.openapi()["components"]["schemas"]


def test_fastapi_may_be_imported_first():
    """In this process it comes second, after `conftest.py` has imported the library."""
    program = f"import fastapi.encoders, a2al; print(fastapi.encoders.jsonable_encoder(a2al.AID({TEXT!r})))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == f"{TEXT}\n"


async def test_a_secret_or_a_part_of_a_node_is_not_serialised(network):
    async with network.node() as node:
        agent = await node.agent("agent")
        await agent.serve_streams(echo)
        await agent.access.allow(agent.aid)
        identity = a2al.Identity.generate()
        secrets = [identity, identity.master_key, a2al.WalletRequest(PEER), TURN_SERVER]
        features = [getattr(agent, name) for name in FEATURES]
        handles = [
            agent.chat(PEER),
            await agent.notes.send(agent.aid, "hello"),
            await agent.inbox.receive(hold=True),
            await agent.rooms.create("room"),
            await agent.connect(agent.aid),
        ]
        refused = [*secrets, node, agent, *features, *handles]
        assert sorted(type(one).__name__ for one in refused) == sorted(NOT_VALUES)
        for one in refused:
            assert_refused(one)


def test_no_object_of_another_package_is_serialised():
    with a2al.blocking.Node(listen="127.0.0.1:0") as node:
        assert_refused(node.agent("agent"))
    assert_refused(a2al.coalition.OwnerKey.generate())


@pytest.mark.anyio
async def test_no_part_of_a_shared_node_is_serialised(tmp_path):
    async with shared_stage(tmp_path / "node") as stage:
        assert_refused(stage.mes[1])
        assert_refused(await stage.mes[1].rooms.create("room"))


def assert_refused(one):
    with pytest.raises(TypeError, match=f"{type(one).__name__} is not serialised"):
        jsonable_encoder({"nested": [one]})
    with pytest.raises(ValueError, match="Unable to serialize unknown type"):
        pydantic.TypeAdapter(Any).dump_json(one)
    with pytest.raises(pydantic.PydanticSchemaGenerationError):
        pydantic.TypeAdapter(type(one))


@pytest.mark.usefixtures("files_are_fetched")
async def test_a_file_is_fetched_by_a_reference_that_went_through_json(network):
    async with pair(network) as (alice, bob):
        await bob.notes.send(alice.aid, file=b"a file")
        message = await alice.inbox.receive(hold=True)
        fields = jsonable_encoder(message.file)
        assert fields.keys() == {"id", "name", "size"}
        path = await alice.objects.get(pydantic.TypeAdapter(a2al.ObjectRef).validate_python(fields))
        assert path.read_bytes() == b"a file"


def checkpointed(schema, state, serializer=None):
    """Run a graph on this state, and read the state back from its checkpoint."""
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, StateGraph

    builder = StateGraph(schema).add_node("step", lambda _: state).add_edge(START, "step")
    graph = builder.compile(checkpointer=InMemorySaver(serde=serializer))
    config = {"configurable": {"thread_id": "1"}}
    graph.invoke(state, config)
    return graph.get_state(config).values


@pytest.mark.sealed
def test_values_come_back_from_langgraphs_checkpoints():
    from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

    class State(typing.TypedDict):
        held: Any

    strict = JsonPlusSerializer(allowed_msgpack_modules=VALUES)
    assert_same(checkpointed(State, {"held": EXAMPLES}), {"held": EXAMPLES})
    assert_same(checkpointed(State, {"held": EXAMPLES}, strict), {"held": EXAMPLES})
    assert_same(checkpointed(State, {"held": EVERYTHING}), {"held": EVERYTHING})
    only_the_model = JsonPlusSerializer(allowed_msgpack_modules=[Everything])
    assert_same(checkpointed(State, {"held": EVERYTHING}, only_the_model), {"held": EVERYTHING})
    assert checkpointed(Everything, dict(EVERYTHING)) == dict(EVERYTHING)
    odd = checkpointed(State, {"held": listing_with_odd_meta()})["held"].meta["odd"]
    assert odd == [b"\xff", float("inf"), None, None, {"1": -(2.0**64)}]

    identity = a2al.Identity.generate()
    for secret in (identity, identity.master_key, TURN_SERVER):
        with pytest.raises(TypeError, match="not msgpack serializable"):
            checkpointed(State, {"held": secret})


def test_pickles_of_release_0_1_0_load():
    released = (
        b"\x80\x04\x95\xeb\x00\x00\x00\x00\x00\x00\x00]\x94(\x8c\x16a2al.core.identity.aid\x94\x8c\x03AID\x94"
        b"\x93\x94)\x81\x94N}\x94\x8c\x06_bytes\x94C\x15\xa3\x0f\xb8|\xc8\xca\r\xd7\x14;\xc3b\xbdX\xc6\xb7LC_"
        b"\xb6<\x94s\x86\x94b\x8c\x16a2al.core.objects.refs\x94\x8c\tObjectRef\x94\x93\x94)\x81\x94}\x94(\x8c"
        b"\x02id\x94\x8c@" + b"ab" * 32 + b"\x94\x8c\x04name\x94\x8c\x05a.txt\x94\x8c\x04size\x94K\x03\x8c"
        b"\x07_source\x94Nube."
    )
    assert pickle.loads(released) == [PEER, EXAMPLES["ObjectRef"]]
