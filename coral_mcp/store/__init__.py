"""The run folder: a SQLite database and a git repository of snapshots."""
