"""One agent's features: building them from what is saved, and connecting them to the node.

The node's shared parts are in `startup`. The list of its agents is in `registry`.
"""

from sqlite3 import Connection
from typing import Self

from attrs import Factory, frozen

from a2al._base.concurrency import TaskScope
from a2al._base.forks import OwningProcess
from a2al._runtime import schema
from a2al._runtime.agent_store import AgentStore
from a2al._runtime.context import AgentContext
from a2al._runtime.directory import publications_sql
from a2al._runtime.directory.api import Directory, Records
from a2al._runtime.directory.awake import AwakeFilter
from a2al._runtime.directory.duplicates import DuplicateWatcher
from a2al._runtime.directory.publications import Publications
from a2al._runtime.keys import stored_keys
from a2al._runtime.messages.attachments import MessageAttachments
from a2al._runtime.messages.messaging import Messaging, MessagingState
from a2al._runtime.objects.mailbox_client import MailboxFileClient
from a2al._runtime.objects.objects import Objects
from a2al._runtime.objects.releaser import Releaser
from a2al._runtime.objects.server import ObjectServer
from a2al._runtime.objects.store import BlobStore
from a2al._runtime.objects.upload_job import UploadContext
from a2al._runtime.objects.upload_queue import UploadQueue
from a2al._runtime.objects.uploader import Uploader
from a2al._runtime.rooms import rooms_sql
from a2al._runtime.rooms.mail import RoomMail
from a2al._runtime.rooms.manager import RoomAttachments, RoomManager
from a2al._runtime.rooms.rooms import Rooms
from a2al._runtime.rooms.uploads import RoomUploads
from a2al._runtime.service.access import Access, PolicyStore, load_policy
from a2al._runtime.service.client import ServiceClient
from a2al._runtime.service.server import ServiceServer
from a2al._runtime.service.service import Service
from a2al._runtime.startup import NodeServices
from a2al.core.access import Policy
from a2al.core.dht.publisher import RecordSpec
from a2al.core.identity.aid import AID
from a2al.core.identity.keys import Signer, SigningKey
from a2al.core.objects import wire as object_wire
from a2al.core.rooms import frames as room_frames


@frozen
class SavedAgent:
    """What an agent starts from, beside its name and its key. The defaults are those of a new agent."""

    policy: Policy = Factory(Policy)
    record_specs: list[RecordSpec] = Factory(list)
    retired_keys: list[SigningKey] = Factory(list)
    messages: MessagingState = Factory(MessagingState)
    is_portable: bool = False

    @classmethod
    def load(cls, db: Connection, aid: AID) -> Self:
        return cls(
            policy=load_policy(db, aid),
            record_specs=publications_sql.load(db, aid),
            retired_keys=stored_keys.load_retired_keys(db, aid),
            messages=MessagingState.load(db, aid),
        )


@frozen
class AgentServices:
    """The objects that do one agent's work, one or a few for each feature. `Agent` passes its calls to them.

    Its life is `build`, `start`, and then `close` with the node. One that is removed earlier has `detach`
    called before `close`. None of these waits, so no other task sees an agent that is half there.
    """

    agent_context: AgentContext
    publications: Publications
    directory: Directory
    records: Records
    duplicate_watcher: DuplicateWatcher
    policy_store: PolicyStore
    access: Access
    server: ServiceServer
    service: Service
    client: ServiceClient
    messaging: Messaging
    blob_store: BlobStore
    object_server: ObjectServer
    uploader: Uploader
    room_manager: RoomManager
    rooms: Rooms
    objects: Objects
    process: OwningProcess = Factory(OwningProcess)

    @classmethod
    def build(cls, node: NodeServices, name: str, signer: Signer, saved: SavedAgent) -> Self:
        """Make the agent's features, giving each the parts of the node that it needs."""
        agent_context = AgentContext(
            name=name,
            signer=signer,
            retired_keys=saved.retired_keys,
            verifier=node.verifier,
            tasks=node.tasks,
            environment=node.environment,
            clock=node.clock,
            is_portable=saved.is_portable,
        )
        publications = Publications(agent_context, saved.record_specs, node.dht, node.store, node.environment)
        policy_store = PolicyStore(agent_context, saved.policy, node.store)
        agent_store = AgentStore(agent_context, node.store, node.environment, saved.messages.last_seq)
        room_manager = RoomManager(agent_store, node.pool, node.dht, node.tasks)
        objects_folder = None
        if node.folder:
            objects_folder = node.folder / schema.OBJECTS_FOLDER / bytes(signer.aid).hex()
        # Objects import neither messages nor rooms, and messages do not import rooms. So what the lower
        # feature needs of the higher is handed to it here.
        uploads = UploadQueue(node.named_mailboxes.own)
        uploads.rooms = RoomUploads(room_manager, uploads)
        blob_store = BlobStore(
            agent_store, objects_folder, [MessageAttachments(), RoomAttachments(room_manager)], uploads
        )
        object_server = ObjectServer(blob_store, policy_store)
        mailbox_client = MailboxFileClient(agent_context, node.named_mailboxes, node.pool, node.dht)
        upload_tasks = TaskScope(node.tasks)
        releaser = Releaser(agent_store, uploads, mailbox_client, upload_tasks)
        upload_context = UploadContext(
            blob_store, policy_store, mailbox_client, releaser, object_server.activity.fetchers
        )
        messaging = Messaging(
            agent_store,
            policy_store,
            blob_store,
            node.delivery_network,
            TaskScope(node.tasks),
            node.consumers,
            add_invitation=rooms_sql.add_invitation,
        )
        server = ServiceServer(agent_context, policy_store, node.stream_router.untrusted_slots)
        awake_filter = AwakeFilter(agent_context, node.pool, node.dialler)
        return cls(
            agent_context=agent_context,
            publications=publications,
            directory=Directory(agent_context, publications, node.dht, awake_filter),
            records=Records(agent_context, publications, node.dht),
            duplicate_watcher=DuplicateWatcher(agent_context, node.dht, node.verifier, node.tasks),
            policy_store=policy_store,
            access=Access(policy_store),
            server=server,
            service=Service(agent_context, server, node.tasks),
            client=ServiceClient(agent_context.aid, agent_context.check_can_sign, node.pool),
            messaging=messaging,
            blob_store=blob_store,
            object_server=object_server,
            uploader=Uploader(upload_context, upload_tasks),
            room_manager=room_manager,
            rooms=Rooms(room_manager, blob_store, messaging.outbox),
            objects=Objects(
                blob_store, policy_store, node.pool, node.extra_connections, mailbox_client, releaser
            ),
        )

    def start(self, node: NodeServices, saved: SavedAgent) -> None:
        """Have the node answer for the agent and publish it, and start the agent's background tasks."""
        aid = self.agent_context.aid
        policy_store = self.policy_store
        # An incoming stream's first bytes say which of these protocols it is for.
        node.stream_router.handlers[aid] = {
            **self.server.handlers,
            **self.messaging.inbound.handlers,
            room_frames.MAGIC: self.room_manager.accept,
            object_wire.MAGIC: self.object_server.serve,
        }
        node.traversal.manager.policies[aid] = lambda: policy_store.policy
        node.traversal.hub_client.add(aid)
        node.key_manager.activate(self.agent_context, saved.record_specs)
        self.duplicate_watcher.start()
        self.messaging.start(node.aid, saved.messages)
        self.room_manager.start(RoomMail(self.messaging, node.delivery_network))
        self.uploader.start()

    def detach(self, node: NodeServices) -> None:
        """Stop the node from routing streams and calls to the agent. `KeyManager.remove` takes its key."""
        aid = self.agent_context.aid
        del node.stream_router.handlers[aid]
        del node.traversal.manager.policies[aid]
        node.traversal.hub_client.remove(aid)

    def close(self) -> None:
        """End the agent's background tasks, and release its files."""
        self.duplicate_watcher.close()
        self.messaging.close()
        self.room_manager.close()
        self.uploader.close()
        if not self.process.is_another:  # a forked child must leave its parent's files alone
            self.blob_store.close()
