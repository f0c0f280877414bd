-- One row for each model request, or for each report of a CLI whose requests cannot be seen.
CREATE TABLE spend (
    id INTEGER PRIMARY KEY,
    created REAL NOT NULL,
    agent TEXT NOT NULL,
    brand TEXT NOT NULL,
    model TEXT NOT NULL,
    source TEXT NOT NULL, -- gateway or cli
    input INTEGER NOT NULL, -- tokens that were neither read from a cache nor written to one
    cache_read INTEGER NOT NULL,
    cache_write INTEGER NOT NULL,
    output INTEGER NOT NULL,
    reasoning INTEGER NOT NULL, -- a part of output
    cost REAL, -- US dollars; NULL while the model's price is unknown
    estimated INTEGER NOT NULL,
    in_flight INTEGER NOT NULL -- holds an estimate, which stands if the server is killed
);
CREATE INDEX spend_total ON spend (in_flight, cost);

-- Connections and model requests that agents were denied.
CREATE TABLE refusals (
    agent TEXT NOT NULL,
    target TEXT NOT NULL,
    reason TEXT NOT NULL,
    count INTEGER NOT NULL,
    latest REAL NOT NULL,
    PRIMARY KEY (agent, target, reason)
);

-- The latest running totals that a CLI gave for a conversation, so that a resume does not count them again.
CREATE TABLE reported_totals (
    agent TEXT NOT NULL,
    conversation TEXT NOT NULL,
    totals TEXT NOT NULL, -- JSON
    PRIMARY KEY (agent, conversation)
);
