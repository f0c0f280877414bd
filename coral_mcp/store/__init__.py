"""The run's SQLite database, and the layout of the run folder. Start with `store.Store`, which opens both.

- `database` has connections, transactions and migrations. A schema change is a new file in `migrations/`.
- `folder` has the run folder's paths and lock. `disk` and `rate_limits` keep a bad or full disk from harming the run.
- Each other module owns the tables of one subject, and defines their row types. `history` only reads, across subjects.
"""
