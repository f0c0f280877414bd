-- Each regrade that takes in a changed grader makes a new edition of the task.
ALTER TABLE tasks ADD COLUMN edition INTEGER NOT NULL DEFAULT 1;

ALTER TABLE attempts ADD COLUMN trial INTEGER NOT NULL DEFAULT 0;
ALTER TABLE attempts ADD COLUMN repeats INTEGER NOT NULL DEFAULT 1; -- gradings that the score is the mean of
ALTER TABLE attempts ADD COLUMN spread REAL; -- their standard deviation
ALTER TABLE attempts ADD COLUMN regrade_turn INTEGER; -- its place in line, while it waits to be graded again

DROP INDEX attempts_pending;
CREATE INDEX attempts_pending ON attempts (number) WHERE status = 'pending' AND regrade_turn IS NULL;
CREATE INDEX attempts_to_regrade ON attempts (regrade_turn) WHERE regrade_turn IS NOT NULL;

-- The single gradings behind a mean.
CREATE TABLE samples (
    id INTEGER PRIMARY KEY,
    attempt INTEGER NOT NULL REFERENCES attempts (number),
    phase TEXT NOT NULL, -- search or final
    score REAL NOT NULL,
    metrics TEXT NOT NULL, -- JSON
    current INTEGER NOT NULL DEFAULT 1 -- 0 once the attempt is regraded
);
CREATE INDEX samples_by_attempt ON samples (attempt, phase);

-- Held-out gradings. For the operator only.
CREATE TABLE finals (
    attempt INTEGER PRIMARY KEY REFERENCES attempts (number),
    status TEXT NOT NULL, -- pending, scored, or how it failed
    score REAL,
    spread REAL,
    feedback TEXT NOT NULL DEFAULT '',
    metrics TEXT NOT NULL DEFAULT '{}', -- JSON
    log TEXT NOT NULL DEFAULT ''
);

-- What an attempt was before the operator regraded or voided it.
CREATE TABLE revisions (
    id INTEGER PRIMARY KEY,
    attempt INTEGER NOT NULL REFERENCES attempts (number),
    action TEXT NOT NULL, -- regrade or void
    reason TEXT NOT NULL,
    status TEXT NOT NULL,
    score REAL,
    record INTEGER NOT NULL,
    feedback TEXT NOT NULL,
    metrics TEXT NOT NULL, -- JSON
    final_score REAL,
    created REAL NOT NULL
);
CREATE INDEX revisions_by_attempt ON revisions (attempt);
