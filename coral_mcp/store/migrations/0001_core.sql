-- Times are seconds since 1970. Attempt a17 is the row with number 17; note n3 likewise.

CREATE TABLE settings (
    key TEXT PRIMARY KEY,
    value TEXT NOT NULL -- JSON
);

-- One row for each stretch of time that a server held the run.
CREATE TABLE periods (
    id INTEGER PRIMARY KEY,
    started REAL NOT NULL,
    ended REAL
);

CREATE TABLE tasks (
    name TEXT PRIMARY KEY,
    folder TEXT NOT NULL UNIQUE, -- of the run's copy, under tasks/
    spec TEXT NOT NULL, -- JSON
    source TEXT NOT NULL, -- the task file that it came from
    hidden TEXT NOT NULL, -- JSON: host paths that agents must not see
    seed INTEGER NOT NULL -- the seed's attempt
);

CREATE TABLE agents (
    name TEXT PRIMARY KEY COLLATE NOCASE,
    token TEXT NOT NULL UNIQUE,
    task TEXT NOT NULL REFERENCES tasks (name), -- the one it works on now
    spawned INTEGER NOT NULL, -- 0 for an outside client
    brand TEXT NOT NULL,
    model TEXT,
    state TEXT NOT NULL,
    reason TEXT NOT NULL DEFAULT '',
    conversation TEXT, -- the CLI's own id, for resuming
    created REAL NOT NULL,
    connected REAL -- its first MCP call
);

CREATE TABLE workspaces (
    agent TEXT NOT NULL REFERENCES agents (name),
    task TEXT NOT NULL REFERENCES tasks (name),
    path TEXT NOT NULL, -- relative to the run folder, or absolute for a folder of the user's
    parent INTEGER NOT NULL, -- its latest submission or checkout
    PRIMARY KEY (agent, task)
);

CREATE TABLE attempts (
    number INTEGER PRIMARY KEY,
    task TEXT NOT NULL REFERENCES tasks (name),
    agent TEXT NOT NULL, -- 'seed' for a seed
    title TEXT NOT NULL,
    parent INTEGER REFERENCES attempts (number),
    tree TEXT NOT NULL, -- in snapshots.git, where the commit is tagged with the attempt's id
    "commit" TEXT NOT NULL,
    status TEXT NOT NULL,
    score REAL,
    merit REAL, -- the score, signed so that more is better; null keeps it off the leaderboard
    record INTEGER NOT NULL DEFAULT 0,
    counted INTEGER NOT NULL, -- 1 if it uses the attempt budget
    feedback TEXT NOT NULL DEFAULT '',
    metrics TEXT NOT NULL DEFAULT '{}', -- JSON
    gaps TEXT NOT NULL DEFAULT '[]', -- JSON: promises that its grading could not keep
    seconds REAL, -- the candidate's time
    submitted REAL NOT NULL,
    graded REAL
);
CREATE INDEX attempts_by_merit ON attempts (task, merit DESC, number) WHERE merit IS NOT NULL;
CREATE INDEX attempts_by_agent ON attempts (task, agent, merit DESC, number);
CREATE INDEX attempts_by_tree ON attempts (tree);
CREATE INDEX attempts_pending ON attempts (number) WHERE status = 'pending';
CREATE INDEX attempts_uncounted ON attempts (number) WHERE counted = 0;

-- The bulky parts of a grade, kept apart so that attempts stay small.
CREATE TABLE attempt_details (
    attempt INTEGER PRIMARY KEY REFERENCES attempts (number),
    output TEXT NOT NULL, -- what agents may read of the candidate's output
    private TEXT NOT NULL, -- JSON; operator only
    log TEXT NOT NULL -- operator only: tracebacks, and all output
);

-- Unsubmitted work that a checkout replaced.
CREATE TABLE stashes (
    number INTEGER PRIMARY KEY,
    agent TEXT NOT NULL REFERENCES agents (name),
    task TEXT NOT NULL REFERENCES tasks (name),
    parent INTEGER NOT NULL REFERENCES attempts (number),
    tree TEXT NOT NULL,
    created REAL NOT NULL
);

CREATE TABLE notes (
    number INTEGER PRIMARY KEY,
    title TEXT NOT NULL,
    agent TEXT NOT NULL,
    superseded_by INTEGER REFERENCES notes (number),
    created REAL NOT NULL,
    updated REAL NOT NULL
);

-- A note's text is its entries in order. They are only ever added.
CREATE TABLE note_entries (
    id INTEGER PRIMARY KEY,
    note INTEGER NOT NULL REFERENCES notes (number),
    agent TEXT NOT NULL,
    title TEXT NOT NULL, -- the note's title from this entry on
    body TEXT NOT NULL,
    created REAL NOT NULL
);
CREATE INDEX note_entries_by_note ON note_entries (note, id);

CREATE TABLE skills (
    id INTEGER PRIMARY KEY,
    name TEXT NOT NULL,
    version INTEGER NOT NULL,
    agent TEXT NOT NULL,
    description TEXT NOT NULL,
    instructions TEXT NOT NULL,
    tree TEXT NOT NULL, -- its folder, in snapshots.git
    created REAL NOT NULL,
    UNIQUE (name, version)
);

-- Who took in what.
CREATE TABLE reads (
    id INTEGER PRIMARY KEY,
    agent TEXT NOT NULL,
    kind TEXT NOT NULL, -- note, skill, attempt, checkout or workspace
    ref TEXT NOT NULL, -- n3, a skill's name, a17 or an agent's name
    created REAL NOT NULL
);

CREATE TABLE messages (
    id INTEGER PRIMARY KEY,
    sender TEXT NOT NULL,
    recipient TEXT NOT NULL, -- an agent, 'all' or 'operator'
    body TEXT NOT NULL,
    created REAL NOT NULL
);

CREATE TABLE notices (
    id INTEGER PRIMARY KEY,
    agent TEXT NOT NULL REFERENCES agents (name),
    kind TEXT NOT NULL, -- heartbeat, message or record
    name TEXT NOT NULL,
    text TEXT NOT NULL,
    attempt INTEGER, -- the grade that made it due
    created REAL NOT NULL,
    delivered REAL,
    via TEXT -- result, hook or prompt
);
CREATE INDEX notices_waiting ON notices (agent, id) WHERE delivered IS NULL;

-- How near each heartbeat is to being due, and an agent's own changes to it.
CREATE TABLE heartbeats (
    agent TEXT NOT NULL, -- '' for the run's own count
    task TEXT NOT NULL,
    name TEXT NOT NULL,
    progress REAL NOT NULL DEFAULT 0, -- attempts counted, or when idle time began
    every REAL,
    prompt TEXT,
    PRIMARY KEY (agent, task, name)
);

-- What happened, for the operator.
CREATE TABLE events (
    id INTEGER PRIMARY KEY,
    kind TEXT NOT NULL,
    agent TEXT,
    text TEXT NOT NULL,
    created REAL NOT NULL
);

-- Notes and skills are indexed apart from attempts, whose number would drown them.
CREATE VIRTUAL TABLE knowledge_search USING fts5 (
    ref UNINDEXED, agent UNINDEXED, title, body, tokenize = 'porter unicode61 remove_diacritics 2'
);
CREATE VIRTUAL TABLE attempt_search USING fts5 (
    ref UNINDEXED, agent UNINDEXED, title, body, tokenize = 'porter unicode61 remove_diacritics 2'
);
