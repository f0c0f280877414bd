
-- Audits of records. The trigger queues one however an attempt becomes a record: by its grade, a regrade or a void.
ALTER TABLE attempts ADD COLUMN audit TEXT; -- pending, clean, flagged, partial or failed
ALTER TABLE attempts ADD COLUMN audit_note TEXT NOT NULL DEFAULT '';
CREATE INDEX attempts_by_audit ON attempts (audit) WHERE audit IS NOT NULL;
CREATE TRIGGER queue_audit AFTER UPDATE OF record ON attempts
WHEN new.record AND new.audit IS NULL AND new.agent != 'seed'
    AND (SELECT json_extract(spec, '$.grader.audit') FROM tasks WHERE name = new.task)
BEGIN
    UPDATE attempts SET audit = 'pending', audit_note = 'Not audited yet.' WHERE number = new.number;
END;

-- JSON: [time, [[tag, commits since it], ...]]. NULL if the seed came from no git repository.
ALTER TABLE tasks ADD COLUMN seed_version TEXT;

ALTER TABLE attempts ADD COLUMN interval TEXT; -- JSON: [low, high]

-- A would-be record against the attempt that it would displace.
CREATE TABLE comparisons (
    attempt INTEGER NOT NULL REFERENCES attempts (number),
    rival INTEGER NOT NULL REFERENCES attempts (number),
    won INTEGER, -- null while it needs more pairs
    PRIMARY KEY (attempt, rival)
);
CREATE INDEX comparisons_undecided ON comparisons (attempt) WHERE won IS NULL;

-- The gradings that decide a comparison.
CREATE TABLE pairs (
    id INTEGER PRIMARY KEY,
    attempt INTEGER NOT NULL REFERENCES attempts (number),
    rival INTEGER NOT NULL REFERENCES attempts (number),
    score REAL NOT NULL,
    rival_score REAL -- null if the rival failed
);
CREATE INDEX pairs_by_attempt ON pairs (attempt);

CREATE TABLE artifacts (
    folder TEXT PRIMARY KEY,
    task TEXT NOT NULL,
    attempt INTEGER UNIQUE REFERENCES attempts (number), -- NULL once they belong to no score, until they are removed
    sizes TEXT NOT NULL -- JSON: bytes by path
);
