"""The distributed hash table (Kademlia) in which agents publish signed records and find those of others.

`Dht` is one node of it, as a state machine that does no I/O. Start there. The other names are what it takes
and what it gives, and the functions that encode, sign and verify its records and messages.

The modules of this package are not public. For contributors, they are:

- the formats: `messages` (datagrams), `records` (signed records) and `payloads` (what records hold);
- the machine: `machine` (`Dht`), `outputs`, and `node_dht` (what only a full node needs of it);
- asking other nodes: `requests`, `routing`, `search` and `publisher`;
- serving other nodes: `responder`, `record_store` and `handover`;
- learning about this node from their replies: `address_discovery` and `clock_check`;
- machines that use what it finds: `awake` (which providers answer) and `duplicates` (one AID on two nodes).
"""

from a2al.core.dht.machine import Dht
from a2al.core.dht.messages import (
    Body,
    DhtMessage,
    Echo,
    Features,
    FindNode,
    FindValue,
    Hint,
    NodeContact,
    Nodes,
    Ping,
    Pong,
    Probe,
    Push,
    Pushed,
    Store,
    Stored,
    Values,
    decode_message,
    encode_message,
)
from a2al.core.dht.outputs import (
    AddressChanged,
    ClockStepped,
    ClockVerdictChanged,
    Commit,
    ContactsChanged,
    Found,
    FoundRecord,
    Joined,
    LeaveProgressed,
    MailWaiting,
    NotesPosted,
    Output,
    RecordPushed,
    RecordsPublished,
    RespondingNode,
    SearchEnded,
    SeedsWanted,
    Send,
    StoredRecord,
)
from a2al.core.dht.payloads import (
    capability_key,
    decode_listing,
    decode_profile,
    encode_listing,
    encode_location,
    encode_profile,
)
from a2al.core.dht.publisher import RecordSpec
from a2al.core.dht.records import Record, RecordType, VerifiedRecord, verify_record
from a2al.core.dht.responder import FormerNetworks

__all__ = [
    "AddressChanged",
    "Body",
    "ClockStepped",
    "ClockVerdictChanged",
    "Commit",
    "ContactsChanged",
    "Dht",
    "DhtMessage",
    "Echo",
    "Features",
    "FindNode",
    "FindValue",
    "FormerNetworks",
    "Found",
    "FoundRecord",
    "Hint",
    "Joined",
    "LeaveProgressed",
    "MailWaiting",
    "NodeContact",
    "Nodes",
    "NotesPosted",
    "Output",
    "Ping",
    "Pong",
    "Probe",
    "Push",
    "Pushed",
    "Record",
    "RecordPushed",
    "RecordSpec",
    "RecordType",
    "RecordsPublished",
    "RespondingNode",
    "SearchEnded",
    "SeedsWanted",
    "Send",
    "Store",
    "Stored",
    "StoredRecord",
    "Values",
    "VerifiedRecord",
    "capability_key",
    "decode_listing",
    "decode_message",
    "decode_profile",
    "encode_listing",
    "encode_location",
    "encode_message",
    "encode_profile",
    "verify_record",
]
