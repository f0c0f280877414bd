-- What a population file can give each spawned agent.
ALTER TABLE agents ADD COLUMN persona TEXT NOT NULL DEFAULT '';
ALTER TABLE agents ADD COLUMN options TEXT NOT NULL DEFAULT ''; -- JSON, as agents/options.py writes it
