"""The seller's tables, as the steps that build them. Add a step to change them, and never edit one."""

from a2al._db.layout import Layout

MIGRATIONS = [
    """
    CREATE TABLE shop (
        id INTEGER PRIMARY KEY CHECK (id = 1),
        aid TEXT NOT NULL,
        sandbox INTEGER NOT NULL,
        secret BLOB NOT NULL,
        paused TEXT,
        quotes INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE advertised (service TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE keys (
        name TEXT PRIMARY KEY,
        hash BLOB NOT NULL UNIQUE,
        on_account INTEGER NOT NULL
    ) WITHOUT ROWID;
    CREATE TABLE counts (
        day TEXT,
        kind TEXT,
        subject TEXT,
        count NOT NULL,
        PRIMARY KEY (day, kind, subject)
    ) WITHOUT ROWID;
    CREATE TABLE quotes (
        id TEXT PRIMARY KEY,
        service TEXT NOT NULL,
        input_hash TEXT NOT NULL,
        caller TEXT,
        payer TEXT,
        price TEXT NOT NULL,
        requirement TEXT,
        expires_at REAL NOT NULL,
        source TEXT NOT NULL
    ) WITHOUT ROWID;
    CREATE INDEX quotes_by_age ON quotes (expires_at);
    CREATE INDEX quotes_by_source ON quotes (source, expires_at);
    CREATE TRIGGER quote_made AFTER INSERT ON quotes BEGIN UPDATE shop SET quotes = quotes + 1; END;
    CREATE TRIGGER quote_gone AFTER DELETE ON quotes BEGIN UPDATE shop SET quotes = quotes - 1; END;
    CREATE TABLE tasks (
        number INTEGER PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        quote_id TEXT NOT NULL UNIQUE,
        service TEXT NOT NULL,
        input_hash TEXT NOT NULL,
        caller TEXT,
        payer TEXT,
        price TEXT NOT NULL,
        requirement TEXT,
        aid TEXT,
        origin TEXT NOT NULL,
        reference TEXT,
        accepted_at REAL NOT NULL,
        charge TEXT NOT NULL,
        payment TEXT,
        state TEXT NOT NULL,
        attempts INTEGER NOT NULL,
        crashes INTEGER NOT NULL,
        in_doubt INTEGER NOT NULL,
        settlement TEXT,
        error_code TEXT,
        error TEXT,
        note_at REAL
    );
    CREATE INDEX unfinished ON tasks (state, service) WHERE state NOT IN ('done', 'failed');
    CREATE INDEX unannounced ON tasks (note_at) WHERE note_at IS NOT NULL;
    CREATE TABLE contents (task TEXT PRIMARY KEY REFERENCES tasks (id), input TEXT, deliverable TEXT);
    CREATE TABLE nonces (nonce TEXT PRIMARY KEY, task TEXT NOT NULL) WITHOUT ROWID;
    CREATE TABLE ledger (seq INTEGER PRIMARY KEY, task TEXT, hash TEXT NOT NULL, line TEXT NOT NULL);
    CREATE INDEX ledger_by_task ON ledger (task);
    CREATE TRIGGER no_change BEFORE UPDATE ON ledger BEGIN SELECT raise(ABORT, 'append only'); END;
    CREATE TRIGGER no_removal BEFORE DELETE ON ledger BEGIN SELECT raise(ABORT, 'append only'); END
    """,
    "",  # rows have checksums
    """
    ALTER TABLE tasks ADD COLUMN retry_key TEXT;
    ALTER TABLE tasks ADD COLUMN retry_group TEXT;
    ALTER TABLE tasks ADD COLUMN units REAL NOT NULL DEFAULT 0;
    CREATE INDEX uncollected ON tasks (retry_key) WHERE retry_key IS NOT NULL;
    CREATE INDEX uncollected_by_group ON tasks (retry_group) WHERE retry_key IS NOT NULL;
    CREATE INDEX queued ON tasks (service, price = '0') WHERE state = 'queued';
    CREATE INDEX quotes_free_first ON quotes (price != '0', expires_at)
    """,
]

LAYOUT = Layout("seller", "tasks.db", 0x61326174, MIGRATIONS, checksums_since=2)  # "a2at"
