-- For SQLite; postgres.rs translates the types. Times are milliseconds since 1970, and flags are 0 or 1.

-- One row. It tells what this coordinator makes on sources from what another does.
CREATE TABLE instance (
    id TEXT NOT NULL,
    -- Where its work tables are, once their store has been marked as its own.
    work TEXT
) STRICT;

CREATE TABLE schedules (
    job TEXT PRIMARY KEY,
    paused INTEGER NOT NULL,
    -- When it is next to start, unless it is continuous.
    due INTEGER
) STRICT;

CREATE TABLE jobs (
    name TEXT NOT NULL,
    version INTEGER NOT NULL,
    project TEXT NOT NULL,
    source TEXT NOT NULL,
    -- The files that it names, as a JSON object.
    attachments TEXT NOT NULL,
    applied_at INTEGER NOT NULL,
    PRIMARY KEY (name, version)
) STRICT;

CREATE TABLE runs (
    -- The order in which runs started, whatever the clock said.
    sequence INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    job TEXT NOT NULL,
    project TEXT NOT NULL,
    -- The idempotency key that it was started with.
    start_key TEXT,
    -- When it ended, unless it has rejects or doubts, and so is kept.
    ended_at INTEGER,
    active INTEGER NOT NULL,
    -- A continuous run of which nothing needs keeping.
    fleeting INTEGER NOT NULL DEFAULT 0,
    -- The state machine's whole state, as JSON.
    record TEXT NOT NULL
) STRICT;
CREATE INDEX runs_of_a_job ON runs (job, sequence);
CREATE INDEX runs_of_a_project ON runs (project, sequence);
CREATE INDEX fleeting_runs ON runs (job, sequence) WHERE fleeting = 1;
CREATE INDEX ended_runs ON runs (ended_at);
CREATE UNIQUE INDEX one_run_for_a_key ON runs (job, start_key) WHERE start_key IS NOT NULL;
CREATE UNIQUE INDEX one_active_run ON runs (job) WHERE active = 1;

-- The last batch number that each load step was given.
CREATE TABLE streams (
    job TEXT NOT NULL,
    step TEXT NOT NULL,
    generation TEXT NOT NULL,
    batch INTEGER NOT NULL,
    -- The last batch that is known to be in `target`: 0 for none, NULL after a reset.
    committed INTEGER,
    target TEXT,
    PRIMARY KEY (job, step)
) STRICT;

CREATE TABLE positions (
    job TEXT NOT NULL,
    step TEXT NOT NULL,
    agent TEXT NOT NULL,
    -- The run whose marks it needs.
    marks_run TEXT,
    record TEXT NOT NULL,
    PRIMARY KEY (job, step, agent)
) STRICT;

-- Batches of new rows that a load has yet to take.
CREATE TABLE backlog (
    job TEXT NOT NULL,
    step TEXT NOT NULL,
    batch INTEGER NOT NULL,
    -- The run whose work tables hold them.
    run TEXT NOT NULL,
    record TEXT NOT NULL,
    PRIMARY KEY (job, step, batch)
) STRICT;

CREATE TABLE agents (
    name TEXT PRIMARY KEY,
    -- The SHA-256 of the one public key that may use the name.
    key TEXT NOT NULL,
    joined_at INTEGER NOT NULL,
    version TEXT NOT NULL DEFAULT '',
    last_contact INTEGER,
    -- Their names, as a JSON list.
    connections TEXT NOT NULL DEFAULT '[]',
    certified_until INTEGER,
    -- Its silence has been reported.
    is_silent INTEGER NOT NULL DEFAULT 0
) STRICT;

CREATE TABLE invites (
    -- The SHA-256 of the secret.
    fingerprint TEXT PRIMARY KEY,
    agent TEXT NOT NULL,
    expires_at INTEGER NOT NULL,
    -- The key that it was used with.
    used_by TEXT
) STRICT;

CREATE TABLE tokens (
    name TEXT PRIMARY KEY,
    -- The SHA-256 of the secret.
    fingerprint TEXT NOT NULL UNIQUE,
    -- As the protocol numbers it.
    role INTEGER NOT NULL,
    -- A JSON list; empty for all.
    projects TEXT NOT NULL,
    expires_at INTEGER
) STRICT;

CREATE TABLE audit (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT,
    at INTEGER NOT NULL,
    who TEXT NOT NULL,
    action TEXT NOT NULL,
    subject TEXT NOT NULL,
    outcome TEXT NOT NULL
) STRICT;

CREATE TABLE schemas (
    project TEXT NOT NULL,
    name TEXT NOT NULL,
    source TEXT NOT NULL,
    PRIMARY KEY (project, name)
) STRICT;

-- How each job's last run ended, not counting those that were cancelled.
CREATE TABLE outcomes (
    job TEXT PRIMARY KEY,
    state TEXT NOT NULL,
    seconds REAL NOT NULL,
    succeeded_at INTEGER
) STRICT;

-- What the webhook has yet to be told.
CREATE TABLE notices (
    sequence INTEGER PRIMARY KEY AUTOINCREMENT,
    at INTEGER NOT NULL,
    body TEXT NOT NULL
) STRICT;
