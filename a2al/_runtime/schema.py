"""The node's database: its schema, as the steps that build it, and what to do about a damaged value.

The first step builds format 5, which is the first that was released. Each later step makes the next format.
A file's format is its `user_version`. The queries on these tables lie with the features that own them.

To change the schema, add a step. Never edit one, even its spacing: a file is checked against the exact text
of its format's schema, and files written by every release must keep opening. A new file gets only the
tables, indexes and triggers that the steps end with, and no rows. Use nothing that SQLite 3.34 lacks.
`a2al._db.checksums` has the rules for a new table.
"""

from sqlite3 import Connection

from a2al._db.checksums import BulkyColumn
from a2al._db.layout import Layout
from a2al._runtime.keys import stored_keys

FILE_NAME = "node.db"
OBJECTS_FOLDER = "objects"  # beside the database, with a folder of files for each agent
MAILBOX_FOLDER = "mailbox"  # beside it too, with the sealed files that are kept for others

_MIGRATIONS = [
    # Format 5.
    """
    CREATE TABLE node (
        id INTEGER PRIMARY KEY CHECK (id = 1),
        seed BLOB NOT NULL,
        port INTEGER NOT NULL,
        bootstrap TEXT NOT NULL
    );
    CREATE TABLE peers (
        host TEXT NOT NULL,
        port INTEGER NOT NULL,
        UNIQUE (host, port)
    );
    CREATE TABLE agents (
        aid BLOB NOT NULL UNIQUE,
        name TEXT NOT NULL UNIQUE,
        seed BLOB NOT NULL,
        proof BLOB NOT NULL
    );
    CREATE TABLE retired_keys (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        seed BLOB NOT NULL,
        proof BLOB NOT NULL
    );
    CREATE TABLE access (
        agent BLOB PRIMARY KEY REFERENCES agents (aid) ON DELETE CASCADE,
        anyone INTEGER NOT NULL,
        token_hash BLOB NOT NULL,
        enrol INTEGER NOT NULL
    );
    CREATE TABLE access_peers (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        peer BLOB NOT NULL,
        allowed INTEGER NOT NULL,
        PRIMARY KEY (agent, peer)
    );
    CREATE TABLE drafts (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        key BLOB NOT NULL,
        slot INTEGER NOT NULL,
        type INTEGER NOT NULL,
        payload BLOB NOT NULL,
        until INTEGER,
        PRIMARY KEY (agent, key, slot)
    );
    CREATE TABLE holdings (
        key BLOB NOT NULL,
        slot BLOB NOT NULL,
        record BLOB NOT NULL,
        informant INTEGER NOT NULL,
        origin TEXT NOT NULL,
        until INTEGER NOT NULL,
        UNIQUE (key, slot)
    );
    CREATE TABLE latest_proofs (
        aid BLOB NOT NULL UNIQUE,
        issued_at INTEGER NOT NULL
    );
    CREATE TABLE correspondents (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        peer BLOB NOT NULL,
        state TEXT NOT NULL,
        name TEXT NOT NULL,
        note TEXT NOT NULL,
        origin TEXT NOT NULL,
        changed_at REAL NOT NULL,
        awaits TEXT NOT NULL,
        addresses TEXT NOT NULL,
        key BLOB NOT NULL,
        issued_at INTEGER NOT NULL,
        expires_at TEXT NOT NULL,
        takes_letters INTEGER NOT NULL,
        last_seq INTEGER NOT NULL,
        read_position INTEGER NOT NULL,
        unread INTEGER NOT NULL, hubs TEXT NOT NULL DEFAULT '',
        PRIMARY KEY (agent, peer)
    ) WITHOUT ROWID;
    CREATE INDEX correspondents_waiting ON correspondents (agent, changed_at) WHERE state = 'in_pending';
    CREATE TABLE invites (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        token_hash BLOB NOT NULL,
        name TEXT NOT NULL,
        expires_at INTEGER NOT NULL,
        used INTEGER NOT NULL,
        PRIMARY KEY (agent, token_hash)
    ) WITHOUT ROWID;
    CREATE TABLE messages (
        position INTEGER PRIMARY KEY,
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        peer BLOB NOT NULL,
        outgoing INTEGER NOT NULL,
        logged_at REAL NOT NULL,
        status TEXT,
        reason TEXT NOT NULL DEFAULT '',
        verdict INTEGER,
        id TEXT NOT NULL,
        kind INTEGER NOT NULL,
        seq BLOB NOT NULL,
        sent_at_ms INTEGER NOT NULL,
        type INTEGER NOT NULL,
        reply_to TEXT,
        sentence INTEGER,
        attachment TEXT,
        salt BLOB NOT NULL,
        body BLOB NOT NULL,
        UNIQUE (agent, id, outgoing)
    );
    CREATE INDEX messages_chat ON messages (agent, peer, position) WHERE kind = 2;
    CREATE INDEX messages_requests ON messages (agent, peer) WHERE kind = 3 AND outgoing;
    CREATE TABLE outbox (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        peer BLOB NOT NULL,
        position INTEGER NOT NULL,
        parked INTEGER NOT NULL,
        expires_at REAL NOT NULL,
        secret BLOB NOT NULL,
        PRIMARY KEY (agent, peer, position)
    ) WITHOUT ROWID;
    CREATE TABLE receipts (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        peer BLOB NOT NULL,
        id TEXT NOT NULL,
        verdict INTEGER NOT NULL,
        owed_at REAL NOT NULL,
        PRIMARY KEY (agent, peer, id)
    ) WITHOUT ROWID;
    CREATE TABLE inbox (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        position INTEGER NOT NULL,
        peer BLOB NOT NULL,
        bytes INTEGER NOT NULL,
        answers TEXT,
        state TEXT NOT NULL,
        attempts INTEGER NOT NULL,
        due_at REAL,
        PRIMARY KEY (agent, position)
    ) WITHOUT ROWID;
    CREATE INDEX inbox_unread ON inbox (agent, position) WHERE state = 'unread';
    CREATE INDEX inbox_deferred ON inbox (agent, due_at) WHERE state = 'deferred';
    CREATE INDEX inbox_answers ON inbox (agent, answers) WHERE answers IS NOT NULL;
    CREATE TABLE inbox_usage (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        peer BLOB NOT NULL, -- empty for the total
        bytes INTEGER NOT NULL,
        PRIMARY KEY (agent, peer)
    ) WITHOUT ROWID;
    CREATE TRIGGER inbox_grew AFTER INSERT ON inbox BEGIN
        INSERT INTO inbox_usage VALUES (new.agent, new.peer, new.bytes), (new.agent, x'', new.bytes)
        ON CONFLICT (agent, peer) DO UPDATE SET bytes = bytes + new.bytes;
    END;
    CREATE TRIGGER inbox_shrank AFTER DELETE ON inbox BEGIN
        UPDATE inbox_usage SET bytes = bytes - old.bytes WHERE agent = old.agent AND peer IN (old.peer, x'');
    END;
    CREATE TABLE events (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        seq INTEGER NOT NULL,
        kind TEXT NOT NULL,
        peer BLOB NOT NULL,
        fields TEXT NOT NULL, at REAL NOT NULL DEFAULT 0,
        PRIMARY KEY (agent, seq)
    ) WITHOUT ROWID;
    CREATE TABLE parcels (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        recipient BLOB NOT NULL,
        sender BLOB NOT NULL,
        origin TEXT NOT NULL,
        tag BLOB NOT NULL,
        expires_at REAL NOT NULL,
        bytes INTEGER NOT NULL,
        data BLOB NOT NULL,
        UNIQUE (recipient, sender, tag)
    );
    CREATE INDEX parcels_in_order ON parcels (recipient, number);
    CREATE INDEX parcels_by_expiry ON parcels (expires_at);
    CREATE TABLE parcel_usage (
        account TEXT PRIMARY KEY,
        bytes INTEGER NOT NULL
    ) WITHOUT ROWID;
    CREATE TRIGGER parcel_came AFTER INSERT ON parcels BEGIN
        INSERT INTO parcel_usage VALUES
            ('pair ' || hex(new.sender) || hex(new.recipient), new.bytes),
            ('from ' || hex(new.sender), new.bytes),
            ('via ' || new.origin, new.bytes),
            ('to ' || hex(new.recipient), new.bytes),
            ('all', new.bytes)
        ON CONFLICT (account) DO UPDATE SET bytes = bytes + new.bytes;
    END;
    CREATE TRIGGER parcel_went AFTER DELETE ON parcels BEGIN
        UPDATE parcel_usage SET bytes = bytes - old.bytes WHERE account IN (
            'pair ' || hex(old.sender) || hex(old.recipient),
            'from ' || hex(old.sender),
            'via ' || old.origin,
            'to ' || hex(old.recipient),
            'all'
        );
    END;
    CREATE TABLE rooms (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        id BLOB NOT NULL,
        creator BLOB NOT NULL,
        hints BLOB NOT NULL,
        genesis BLOB NOT NULL DEFAULT x'',
        version INTEGER NOT NULL DEFAULT 0,
        last_seq INTEGER NOT NULL DEFAULT 0,
        cursor INTEGER NOT NULL DEFAULT 0,
        unread INTEGER NOT NULL DEFAULT 0,
        left_at REAL,
        UNIQUE (agent, id)
    );
    CREATE TABLE entries (
        key INTEGER PRIMARY KEY,
        room INTEGER NOT NULL REFERENCES rooms (number) ON DELETE CASCADE,
        state INTEGER NOT NULL,
        seq INTEGER,
        was_shown INTEGER NOT NULL,
        verified INTEGER NOT NULL,
        id BLOB NOT NULL,
        parents BLOB NOT NULL,
        ts INTEGER NOT NULL,
        author BLOB NOT NULL,
        rule TEXT NOT NULL,
        detail BLOB NOT NULL,
        kind TEXT NOT NULL,
        reply_to BLOB,
        mentions TEXT NOT NULL,
        ref BLOB,
        wire BLOB NOT NULL
    );
    CREATE INDEX entries_in_order ON entries (room, seq);
    CREATE INDEX entries_replies ON entries (room, reply_to, seq) WHERE reply_to IS NOT NULL;
    CREATE INDEX entries_refs ON entries (ref) WHERE ref IS NOT NULL;
    CREATE TABLE room_keys (
        room INTEGER NOT NULL REFERENCES rooms (number) ON DELETE CASCADE,
        author BLOB NOT NULL,
        public BLOB NOT NULL,
        proof BLOB NOT NULL,
        logged INTEGER NOT NULL,
        UNIQUE (room, author, public)
    );
    CREATE INDEX room_keys_by_author ON room_keys (author);
    CREATE TABLE room_peers (
        room INTEGER NOT NULL REFERENCES rooms (number) ON DELETE CASCADE,
        peer BLOB NOT NULL,
        entries INTEGER NOT NULL,
        PRIMARY KEY (room, peer)
    ) WITHOUT ROWID;
    CREATE TABLE invitations (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        link TEXT NOT NULL,
        sender BLOB NOT NULL,
        hints BLOB NOT NULL,
        UNIQUE (agent, link, sender)
    );
    CREATE TABLE objects (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        id TEXT NOT NULL,
        name TEXT NOT NULL,
        size INTEGER NOT NULL,
        path BLOB NOT NULL,
        stamp TEXT NOT NULL,
        UNIQUE (agent, id, path)
    );
    CREATE TABLE shares (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        id TEXT NOT NULL,
        audience BLOB NOT NULL,
        PRIMARY KEY (agent, id, audience)
    ) WITHOUT ROWID;
    CREATE INDEX messages_files ON messages (agent, json_extract(attachment, '$.ref'))
    WHERE attachment IS NOT NULL;
    """,
    # Format 6: checksums, clocks that may be wrong, and the handover of mail.
    """
    -- Of a letter that we sent: whether the last to take an answer to it had not asked for that answer.
    ALTER TABLE messages ADD COLUMN answer_taken INTEGER NOT NULL DEFAULT 0;
    CREATE TRIGGER answer_finished_unread AFTER DELETE ON inbox
    WHEN old.answers IS NOT NULL AND old.state = 'unread' BEGIN
        UPDATE messages SET answer_taken = 1 WHERE agent = old.agent AND id = old.answers AND outgoing = 1;
    END;
    ALTER TABLE node ADD COLUMN unchecked_since REAL;
    ALTER TABLE inbox ADD COLUMN deferred_at REAL NOT NULL DEFAULT 0;
    ALTER TABLE parcels ADD COLUMN received_at REAL NOT NULL DEFAULT 0;
    ALTER TABLE parcels ADD COLUMN digest BLOB;
    ALTER TABLE parcels ADD COLUMN is_copy INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX parcels_copied ON parcels (recipient, bytes) WHERE is_copy;
    CREATE INDEX parcels_by_digest ON parcels (digest, recipient);
    CREATE TABLE releases (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        recipient BLOB NOT NULL,
        expires_at REAL NOT NULL,
        digests BLOB NOT NULL,
        record BLOB NOT NULL
    );
    CREATE INDEX releases_by_recipient ON releases (recipient, number);
    CREATE INDEX retired_keys_by_agent ON retired_keys (agent);
    """,
    # Format 7: quotas for strangers, notes that a host has handed out, and separate networks.
    """
    -- A route is a JSON list of origins, and a contact's message has none. The accounts of strangers and of
    -- origins are rows of `inbox_usage`, with their names as `peer`.
    ALTER TABLE inbox ADD COLUMN route TEXT;
    CREATE TRIGGER stranger_wrote AFTER INSERT ON inbox WHEN new.route IS NOT NULL BEGIN
        INSERT INTO inbox_usage
        SELECT new.agent, CAST(account AS BLOB), new.bytes FROM (
            SELECT 'strangers' AS account
            UNION ALL SELECT iif(key = 0, 'sender ', 'holder ') || value FROM json_each(new.route)
        ) WHERE true
        ON CONFLICT (agent, peer) DO UPDATE SET bytes = bytes + new.bytes;
    END;
    CREATE TRIGGER stranger_finished AFTER DELETE ON inbox WHEN old.route IS NOT NULL BEGIN
        UPDATE inbox_usage SET bytes = bytes - old.bytes WHERE agent = old.agent AND peer IN (
            SELECT CAST('strangers' AS BLOB)
            UNION ALL
            SELECT CAST(iif(key = 0, 'sender ', 'holder ') || value AS BLOB) FROM json_each(old.route)
        );
    END;
    UPDATE inbox SET route = '[]' WHERE NOT EXISTS (
        SELECT 1 FROM correspondents WHERE agent = inbox.agent AND peer = inbox.peer AND state = 'mutual'
    );
    INSERT INTO inbox_usage
    SELECT agent, CAST('strangers' AS BLOB), sum(bytes) FROM inbox WHERE route IS NOT NULL GROUP BY agent;
    ALTER TABLE parcels ADD COLUMN route TEXT NOT NULL DEFAULT '[]';
    CREATE TRIGGER parcel_came_by_route AFTER INSERT ON parcels BEGIN
        INSERT INTO parcel_usage
        SELECT iif(key = 0, 'sender ', 'holder ') || value, new.bytes FROM json_each(new.route) WHERE true
        ON CONFLICT (account) DO UPDATE SET bytes = bytes + new.bytes;
    END;
    CREATE TRIGGER parcel_went_by_route AFTER DELETE ON parcels BEGIN
        UPDATE parcel_usage SET bytes = bytes - old.bytes
        WHERE account IN (SELECT iif(key = 0, 'sender ', 'holder ') || value FROM json_each(old.route));
    END;
    UPDATE parcels SET route = json_array(origin);
    INSERT INTO parcel_usage SELECT 'sender ' || origin, sum(bytes) FROM parcels GROUP BY origin;
    CREATE TABLE polled (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        number INTEGER NOT NULL,
        bytes INTEGER NOT NULL,
        position INTEGER NOT NULL,
        body_bytes INTEGER NOT NULL,
        taken_at REAL NOT NULL,
        PRIMARY KEY (agent, number)
    ) WITHOUT ROWID;
    CREATE TRIGGER polled_forgotten AFTER DELETE ON polled BEGIN
        UPDATE messages SET body = x'' WHERE position = old.position;
    END;
    CREATE TABLE networks (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        key_id BLOB NOT NULL, -- empty for one that has no key
        seeds TEXT NOT NULL,
        port INTEGER NOT NULL,
        visit INTEGER NOT NULL, -- greatest for the present one
        left_at REAL NOT NULL
    );
    INSERT INTO networks SELECT 1, x'', iif(bootstrap = '[]', '[""]', bootstrap), port, 1, 0 FROM node;
    CREATE TABLE old AS SELECT * FROM node;
    DROP TABLE node;
    CREATE TABLE node (
        id INTEGER PRIMARY KEY CHECK (id = 1),
        seed BLOB NOT NULL,
        unchecked_since REAL,
        network INTEGER NOT NULL DEFAULT 1
    );
    INSERT INTO node (id, seed, unchecked_since) SELECT id, seed, unchecked_since FROM old;
    DROP TABLE old;
    CREATE TABLE old AS SELECT * FROM peers ORDER BY rowid;
    DROP TABLE peers;
    CREATE TABLE peers (
        host TEXT NOT NULL,
        port INTEGER NOT NULL,
        network INTEGER NOT NULL,
        aid BLOB,
        UNIQUE (network, host, port)
    );
    INSERT INTO peers SELECT host, port, 1, NULL FROM old ORDER BY rowid;
    DROP TABLE old;
    CREATE TABLE old AS SELECT * FROM holdings ORDER BY rowid;
    DROP TABLE holdings;
    CREATE TABLE holdings (
        key BLOB NOT NULL,
        slot BLOB NOT NULL,
        record BLOB NOT NULL,
        informant INTEGER NOT NULL,
        origin TEXT NOT NULL,
        until INTEGER NOT NULL,
        network INTEGER NOT NULL,
        UNIQUE (key, slot, network)
    );
    INSERT INTO holdings SELECT key, slot, record, informant, origin, until, 1 FROM old ORDER BY rowid;
    DROP TABLE old;
    ALTER TABLE parcels ADD COLUMN network INTEGER NOT NULL DEFAULT 1;
    CREATE INDEX parcels_by_network ON parcels (recipient, network);
    ALTER TABLE releases ADD COLUMN network INTEGER NOT NULL DEFAULT 1;
    CREATE TABLE old AS SELECT * FROM drafts ORDER BY rowid;
    DROP TABLE drafts;
    CREATE TABLE drafts (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        key BLOB NOT NULL,
        slot INTEGER NOT NULL,
        type INTEGER NOT NULL,
        payload BLOB NOT NULL,
        until INTEGER,
        key_id BLOB NOT NULL, -- of the private network where it was published, or empty
        PRIMARY KEY (agent, key, slot, key_id)
    );
    INSERT INTO drafts SELECT agent, key, slot, type, payload, until, x'' FROM old ORDER BY rowid;
    DROP TABLE old;
    -- The ids of the latest entries whose tombstones proved false, end to end.
    ALTER TABLE rooms ADD COLUMN corrections BLOB NOT NULL DEFAULT x'';
    -- Of the private network where `anyone` was set, or empty.
    ALTER TABLE access ADD COLUMN key_id BLOB NOT NULL DEFAULT x'';
    """,
    # Format 8: shared nodes, and the headers of messages.
    """
    -- On a shared node, the key of the call that last took the message, which names its process.
    ALTER TABLE inbox ADD COLUMN taken_by TEXT;
    CREATE INDEX inbox_taken ON inbox (taken_by) WHERE taken_by IS NOT NULL;
    -- The id of what such a call has made, until its process is known to have had the answer.
    CREATE TABLE call_results (key TEXT PRIMARY KEY, result TEXT NOT NULL) WITHOUT ROWID;
    -- A JSON object, which is erased with the body.
    ALTER TABLE messages ADD COLUMN headers TEXT;
    DROP TRIGGER polled_forgotten;
    CREATE TRIGGER polled_forgotten AFTER DELETE ON polled BEGIN
        UPDATE messages SET body = x'', headers = NULL WHERE position = old.position;
    END;
    """,
    # Format 9: jobs, rooms and files that wait, and named mailboxes.
    """
    -- Consuming an inbox.
    ALTER TABLE inbox ADD COLUMN handling TEXT;
    ALTER TABLE inbox ADD COLUMN failures INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE inbox ADD COLUMN suspicion INTEGER NOT NULL DEFAULT 0;
    CREATE INDEX inbox_suspects ON inbox (agent, suspicion, failures, position) WHERE suspicion > 0;
    CREATE INDEX inbox_dead ON inbox (agent, peer, bytes, state) WHERE state = 'dead';

    -- Cancelling and expiring messages.
    -- Who signed a release, if that was the sender of its parcels and not their recipient.
    ALTER TABLE releases ADD COLUMN sender BLOB;
    CREATE TABLE withdrawals (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        peer BLOB NOT NULL,
        digest BLOB NOT NULL,
        withdrawn_at REAL NOT NULL,
        PRIMARY KEY (agent, peer, digest)
    ) WITHOUT ROWID;
    CREATE INDEX messages_cancels ON messages (agent, reply_to) WHERE kind = 8;
    CREATE INDEX messages_outcomes ON messages (agent, peer, kind, status)
    WHERE kind = 9 AND status IN ('queued', 'stored');
    CREATE TABLE marks (
        agent BLOB NOT NULL,
        account TEXT NOT NULL,
        number INTEGER NOT NULL,
        position INTEGER NOT NULL REFERENCES messages (position) ON DELETE CASCADE,
        PRIMARY KEY (agent, account, number)
    ) WITHOUT ROWID;
    CREATE INDEX marks_by_position ON marks (position);
    CREATE TABLE deadlines (
        position INTEGER PRIMARY KEY,
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        outgoing INTEGER NOT NULL,
        look_at REAL,
        is_withheld INTEGER NOT NULL,
        ttl_s REAL NOT NULL,
        epoch REAL NOT NULL,
        at REAL NOT NULL,
        latest REAL NOT NULL,
        date REAL,
        is_dated INTEGER NOT NULL
    );
    CREATE INDEX deadlines_due ON deadlines (agent, outgoing, look_at);
    CREATE INDEX deadlines_by_epoch ON deadlines (agent, outgoing, epoch, is_dated);
    CREATE TRIGGER deadline_left_outbox AFTER DELETE ON outbox BEGIN
        DELETE FROM deadlines WHERE position = old.position;
    END;
    CREATE TRIGGER deadline_left_inbox AFTER DELETE ON inbox BEGIN
        DELETE FROM deadlines WHERE position = old.position;
    END;
    CREATE TRIGGER deadline_matters_again AFTER UPDATE OF state ON inbox
    WHEN new.state IN ('unread', 'deferred') BEGIN
        UPDATE deadlines SET look_at = 0, is_withheld = 0 WHERE position = new.position;
    END;

    -- Entries that wait. A list of ids is stored end to end. See `Mark` and `SentEntries`.
    CREATE TABLE room_marks (
        room INTEGER NOT NULL REFERENCES rooms (number) ON DELETE CASCADE,
        member BLOB NOT NULL,
        held BLOB NOT NULL,
        known_count INTEGER NOT NULL,
        forgets INTEGER NOT NULL,
        takes_letters INTEGER NOT NULL,
        refused_at REAL NOT NULL,
        coverage BLOB NOT NULL,
        coverage_count INTEGER NOT NULL,
        coverage_at REAL NOT NULL,
        is_owed INTEGER NOT NULL,
        PRIMARY KEY (room, member)
    ) WITHOUT ROWID;
    CREATE TABLE room_letters (
        number INTEGER PRIMARY KEY,
        room INTEGER NOT NULL REFERENCES rooms (number) ON DELETE CASCADE,
        member BLOB NOT NULL,
        id TEXT NOT NULL,
        tips BLOB NOT NULL,
        bytes INTEGER NOT NULL,
        has_mailbox INTEGER NOT NULL,
        sent_at REAL NOT NULL,
        lingers INTEGER NOT NULL,
        UNIQUE (room, id)
    );
    -- The small files of our own recent entries. `fetched_by` has the AIDs of members, end to end.
    CREATE TABLE posted_files (
        room INTEGER NOT NULL REFERENCES rooms (number) ON DELETE CASCADE,
        object TEXT NOT NULL,
        posted_at REAL NOT NULL,
        fetched_by BLOB NOT NULL,
        PRIMARY KEY (room, object)
    ) WITHOUT ROWID;
    -- Letters that have come, until their entries are in a replica. They are charged as the inbox's are.
    CREATE TABLE kept_letters (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        room BLOB NOT NULL,
        peer BLOB NOT NULL,
        bytes INTEGER NOT NULL,
        route TEXT,
        received_at REAL NOT NULL,
        head BLOB NOT NULL -- the letter, less its entries
    );
    CREATE INDEX kept_letters_by_room ON kept_letters (agent, room);
    CREATE TABLE kept_entries (
        number INTEGER PRIMARY KEY,
        letter INTEGER NOT NULL REFERENCES kept_letters (number) ON DELETE CASCADE,
        subject BLOB, -- names the agent, the room, and the entry that this is or retracts
        is_retraction INTEGER NOT NULL,
        wire BLOB NOT NULL
    );
    CREATE INDEX kept_entries_by_letter ON kept_entries (letter);
    CREATE INDEX kept_entries_by_subject ON kept_entries (subject, is_retraction) WHERE subject IS NOT NULL;
    CREATE TRIGGER letter_kept AFTER INSERT ON kept_letters BEGIN
        INSERT INTO inbox_usage
        SELECT new.agent, account, new.bytes FROM (
            SELECT new.peer AS account UNION ALL SELECT x''
            UNION ALL SELECT CAST('strangers' AS BLOB) WHERE new.route IS NOT NULL
            UNION ALL
            SELECT CAST(iif(key = 0, 'sender ', 'holder ') || value AS BLOB) FROM json_each(new.route)
        ) WHERE true
        ON CONFLICT (agent, peer) DO UPDATE SET bytes = bytes + new.bytes;
    END;
    CREATE TRIGGER kept_letter_went AFTER DELETE ON kept_letters BEGIN
        UPDATE inbox_usage SET bytes = bytes - old.bytes WHERE agent = old.agent AND peer IN (
            SELECT old.peer UNION ALL SELECT x''
            UNION ALL SELECT CAST('strangers' AS BLOB) WHERE old.route IS NOT NULL
            UNION ALL
            SELECT CAST(iif(key = 0, 'sender ', 'holder ') || value AS BLOB) FROM json_each(old.route)
        );
    END;

    -- Small files.
    CREATE TABLE sent_files (
        position INTEGER PRIMARY KEY REFERENCES messages (position) ON DELETE CASCADE,
        agent BLOB NOT NULL,
        peer BLOB NOT NULL,
        object TEXT NOT NULL,
        size INTEGER,
        digests BLOB NOT NULL, -- of the parcels of its pieces, end to end
        with_holders INTEGER NOT NULL,
        in_mailbox INTEGER NOT NULL,
        with_recipient INTEGER NOT NULL
    );
    CREATE INDEX sent_files_by_object ON sent_files (agent, peer, object);
    CREATE INDEX sent_files_with_holders ON sent_files (agent, peer) WHERE with_holders;
    INSERT INTO sent_files
    SELECT position, messages.agent, messages.peer, json_extract(attachment, '$.ref'),
        json_extract(attachment, '$.size'), x'', 0, 0, 0
    FROM outbox CROSS JOIN messages USING (position) WHERE attachment IS NOT NULL;
    CREATE TABLE received_files (
        number INTEGER PRIMARY KEY,
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        peer BLOB NOT NULL,
        carrier TEXT NOT NULL, -- the id of the letter that refers to it
        object TEXT NOT NULL,
        size INTEGER NOT NULL,
        route TEXT,
        since REAL, -- when its last piece came, or about when its message was done
        state TEXT NOT NULL,
        is_whole INTEGER NOT NULL,
        position INTEGER, -- of its message, once that has come
        bytes INTEGER NOT NULL, -- that the inbox is charged
        room BLOB NOT NULL, -- empty for a message's
        UNIQUE (agent, carrier)
    );
    CREATE INDEX received_files_by_object ON received_files (agent, object);
    CREATE INDEX received_files_by_state ON received_files (agent, state, size);
    CREATE INDEX received_files_by_message ON received_files (position);
    CREATE TABLE pieces (
        file INTEGER NOT NULL REFERENCES received_files (number) ON DELETE CASCADE,
        place INTEGER NOT NULL,
        data BLOB NOT NULL,
        UNIQUE (file, place)
    );
    CREATE TRIGGER file_charged AFTER UPDATE OF bytes ON received_files WHEN new.bytes != old.bytes BEGIN
        INSERT INTO inbox_usage
        SELECT new.agent, CAST(account AS BLOB), new.bytes - old.bytes FROM (
            SELECT new.peer AS account
            UNION ALL SELECT x''
            UNION ALL SELECT 'strangers' WHERE new.route IS NOT NULL
            UNION ALL SELECT iif(key = 0, 'sender ', 'holder ') || value FROM json_each(new.route)
        ) WHERE EXISTS (SELECT 1 FROM agents WHERE aid = new.agent)
        ON CONFLICT (agent, peer) DO UPDATE SET bytes = bytes + excluded.bytes;
    END;
    CREATE TRIGGER file_finished AFTER DELETE ON inbox
    WHEN EXISTS (SELECT 1 FROM received_files WHERE position = old.position) BEGIN
        DELETE FROM received_files WHERE position = old.position AND state = 'read';
        UPDATE received_files SET state = 'kept', bytes = 0 WHERE position = old.position;
    END;

    -- Named mailboxes.
    CREATE TABLE named_mailboxes (
        network INTEGER NOT NULL,
        address TEXT NOT NULL,
        dropped_at REAL, -- when a run first did not name it
        PRIMARY KEY (network, address)
    ) WITHOUT ROWID;
    -- A parcel that is kept under `mailbox_bytes` has 'served' or 'guest', and is in no ordinary account.
    ALTER TABLE parcels ADD COLUMN kept_for TEXT;
    DROP TRIGGER parcel_came;
    CREATE TRIGGER parcel_came AFTER INSERT ON parcels WHEN new.kept_for IS NULL BEGIN
        INSERT INTO parcel_usage
        SELECT account, new.bytes FROM (
            SELECT 'pair ' || hex(new.sender) || hex(new.recipient) AS account
            UNION ALL SELECT 'from ' || hex(new.sender)
            UNION ALL SELECT 'via ' || new.origin
            UNION ALL SELECT 'to ' || hex(new.recipient)
            UNION ALL SELECT 'all'
            UNION ALL SELECT iif(key = 0, 'sender ', 'holder ') || value FROM json_each(new.route)
        ) WHERE true
        ON CONFLICT (account) DO UPDATE SET bytes = bytes + new.bytes;
    END;
    DROP TRIGGER parcel_went;
    CREATE TRIGGER parcel_went AFTER DELETE ON parcels WHEN old.kept_for IS NULL BEGIN
        UPDATE parcel_usage SET bytes = bytes - old.bytes WHERE account IN (
            SELECT 'pair ' || hex(old.sender) || hex(old.recipient)
            UNION ALL SELECT 'from ' || hex(old.sender)
            UNION ALL SELECT 'via ' || old.origin
            UNION ALL SELECT 'to ' || hex(old.recipient)
            UNION ALL SELECT 'all'
            UNION ALL SELECT iif(key = 0, 'sender ', 'holder ') || value FROM json_each(old.route)
        );
    END;
    DROP TRIGGER parcel_came_by_route;
    DROP TRIGGER parcel_went_by_route;
    CREATE TRIGGER kept_parcel_came AFTER INSERT ON parcels WHEN new.kept_for IS NOT NULL BEGIN
        INSERT INTO parcel_usage
        SELECT account, new.bytes FROM (
            SELECT 'served' AS account
            UNION ALL SELECT 'guests' WHERE new.kept_for = 'guest'
            UNION ALL SELECT 'guest ' || new.origin WHERE new.kept_for = 'guest'
        ) WHERE true
        ON CONFLICT (account) DO UPDATE SET bytes = bytes + new.bytes;
    END;
    CREATE TRIGGER kept_parcel_went AFTER DELETE ON parcels WHEN old.kept_for IS NOT NULL BEGIN
        UPDATE parcel_usage SET bytes = bytes - old.bytes WHERE account = 'served';
        UPDATE parcel_usage SET bytes = bytes - old.bytes
        WHERE account IN ('guests', 'guest ' || old.origin) AND old.kept_for = 'guest';
    END;

    -- Large files.
    CREATE TABLE held_files (
        number INTEGER PRIMARY KEY AUTOINCREMENT, -- which is also its name on disk
        sender BLOB NOT NULL,
        handle BLOB NOT NULL,
        origin TEXT NOT NULL,
        is_guest INTEGER NOT NULL,
        size INTEGER NOT NULL,
        bytes INTEGER NOT NULL, -- that it is charged as
        held INTEGER NOT NULL,
        readers BLOB NOT NULL, -- the AIDs of those that have yet to release it, end to end
        written_at REAL NOT NULL,
        UNIQUE (sender, handle)
    );
    CREATE TRIGGER held_file_came AFTER INSERT ON held_files BEGIN
        INSERT INTO parcel_usage
        SELECT account, new.bytes FROM (
            SELECT 'served' AS account
            UNION ALL SELECT 'guests' WHERE new.is_guest
            UNION ALL SELECT 'guest ' || new.origin WHERE new.is_guest
        ) WHERE true
        ON CONFLICT (account) DO UPDATE SET bytes = bytes + new.bytes;
    END;
    CREATE TRIGGER held_file_went AFTER DELETE ON held_files BEGIN
        UPDATE parcel_usage SET bytes = bytes - old.bytes
        WHERE account = 'served' OR (old.is_guest AND account IN ('guests', 'guest ' || old.origin));
    END;
    CREATE TABLE file_releases (
        number INTEGER PRIMARY KEY,
        sender BLOB NOT NULL,
        handle BLOB NOT NULL,
        reader BLOB NOT NULL,
        released_at REAL NOT NULL,
        UNIQUE (sender, handle, reader)
    );
    CREATE TABLE uploads (
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        secret TEXT NOT NULL, -- the attachment's grant
        attachment TEXT NOT NULL,
        audience BLOB NOT NULL,
        message TEXT NOT NULL,
        queued_at REAL NOT NULL,
        tried TEXT NOT NULL,
        stored_for BLOB,
        PRIMARY KEY (agent, secret)
    );
    CREATE TABLE owed_releases (
        number INTEGER PRIMARY KEY AUTOINCREMENT,
        agent BLOB NOT NULL REFERENCES agents (aid) ON DELETE CASCADE,
        mailbox TEXT NOT NULL,
        sender BLOB NOT NULL,
        handle BLOB NOT NULL,
        waits_for TEXT NOT NULL,
        owed_at REAL NOT NULL,
        UNIQUE (agent, mailbox, sender, handle)
    );
    """,
]

_BULKY_COLUMNS = {
    "messages": BulkyColumn(
        "body",
        "the message",
        ("id", "agent", "peer", "outgoing"),
        # A chat message (kind 2) becomes a note, which leaves the history and is still known by its id.
        """
        UPDATE messages SET status = 'failed', reason = 'it was damaged on disk'
        WHERE position IN lost AND position IN (SELECT position FROM outbox);
        DELETE FROM outbox WHERE position IN lost;
        DELETE FROM inbox WHERE position IN lost;
        UPDATE messages SET kind = 1 WHERE position IN lost AND kind = 2;
        UPDATE correspondents AS c SET unread = min(unread, (
            SELECT count(*) FROM messages
            WHERE agent = c.agent AND peer = c.peer AND kind = 2 AND position > read_position AND NOT outgoing
        ));
        """,
    ),
    "entries": BulkyColumn(
        "wire",
        "the room's entry",
        ("id", "author"),
        # It keeps its place among the others as an unverified entry (state 2), which members are asked for.
        """
        UPDATE entries SET verified = 0, state = iif(state = 1, 2, state) WHERE key IN lost;
        UPDATE rooms SET version = version + 1, unread = (
            SELECT count(*) FROM entries
            WHERE room = number AND seq > cursor AND state = 1 AND author != agent
        ) WHERE number IN (SELECT room FROM entries WHERE key IN lost);
        """,
        copied_when="{row}.rule != '' OR {row}.kind = 'retract'",  # whose loss would undo what they did
    ),
    "kept_entries": BulkyColumn(
        "wire", "the entry left for a room", ("letter",), "DELETE FROM kept_entries WHERE rowid IN lost"
    ),
    "parcels": BulkyColumn(
        "data",
        "the mail held for another",
        ("recipient", "sender"),
        "DELETE FROM parcels WHERE rowid IN lost",
    ),
    "pieces": BulkyColumn(
        "data",
        "the piece of a received file",
        ("file", "place"),
        """
        UPDATE received_files SET is_whole = 0 WHERE number IN (SELECT file FROM pieces WHERE rowid IN lost);
        DELETE FROM pieces WHERE rowid IN lost;
        """,
    ),
    "holdings": BulkyColumn(
        "record", "the record held for another", ("key",), "DELETE FROM holdings WHERE rowid IN lost"
    ),
}


def _find_damaged_key(db: Connection) -> str | None:
    name = stored_keys.find_damaged_agent(db)
    return f"the key of the agent {name!r} does not match its proof" if name else None


NODE = Layout(
    owner="node",
    file_name=FILE_NAME,
    application_id=0x6132616C,  # "a2al"
    migrations=_MIGRATIONS,
    checksums_since=6,
    first_format=5,
    bulky=_BULKY_COLUMNS,
    last_resort=(
        " With no backup, move both files away, and bring each agent back from its key in `master-keys`."
    ),
    when_in_use=" To be one node in several processes, such as a server's workers, give each `shared=True`.",
    keys_folder=stored_keys.MASTER_KEYS_FOLDER,
    find_fault=_find_damaged_key,
)
