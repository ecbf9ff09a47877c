"""The schema, as the steps that build it. A file's `user_version` is how many of them it has had.

Add a step to change the schema, and never edit one: files written by every release must keep opening.
"""

APPLICATION_ID = 0x6132616C  # "a2al"

MIGRATIONS = [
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
    """,
]
