"""Read-only figures and rows, computed from a run's store. Start at `views.py`, which is what the fronts call.

- `results.py`: what a run's result is, which a strategy can override.
- `status.py`: the JSON of `coral-mcp status`.
- `measures.py`: the statistics of a run and of each brand. `tables.py` formats them.
- `trust.py`: reasons to doubt a score, and whether two runs' scores can be compared.
- `progress.py`: scores over attempts, time and cost.
- `lineage.py`: the tree of attempts, and who built on whose work.
- `rows.py`: leaderboard, spend and held-out rows, and paging.
- `transcripts.py`: reads agents' transcripts.
"""
