"""Co-evolution: a population whose members keep lessons, work in teams, and are forked and pruned.

It is two implementations of `run.strategy.Strategy`, one for a single task and one for a stream of problems. Only the
registry in that module imports this package. Start at `strategy.py`, then read `engine.py`.

- `engine` moves everything on. `single_task` and `stream` decide when the next meeting starts.
- A *meeting* (`meeting`) asks members for *steps* (`steps`, `tools`). It is a *round* (`rounds`, `structures`), in
  which a team makes one attempt, or a *dream* (`dreams`), in which it looks for insights after a setback.
- `outcomes` turns rewards into competence, `membership` picks teams, `lessons` is each member's private memory, and
  `lifecycle` changes who is in the pool. `formulas` has their arithmetic.
- `pool` gives all of these their settings and tables (`member_tables`, `meeting_tables`).
- `results` presents a run to the operator, with `figures`, `summary` and `pages`.
"""
