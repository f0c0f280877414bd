-- What the supervisor must remember of a spawned agent across a restart.
CREATE TABLE supervision (
    agent TEXT PRIMARY KEY COLLATE NOCASE REFERENCES agents (name),
    orders INTEGER NOT NULL DEFAULT 0, -- how often it was paused, resumed or removed
    prompted INTEGER NOT NULL DEFAULT 0, -- 1 once it was started with a prompt, which a tuner never is
    warm_up_ends REAL, -- on the run's clock; null when it is not warming up
    hand_over_asked REAL, -- null when no hand-over is under way
    handed_over REAL, -- when the last one ended
    hand_over_entry INTEGER REFERENCES note_entries (id) -- what it wrote for the last one
);

CREATE INDEX notices_launched ON notices (agent) WHERE via = 'launch';
CREATE INDEX note_entries_by_agent ON note_entries (agent, created);
