"""The library of the reusable graders in `evaluators/`. Loading a task checks its hidden files with the same code.

- Files and tables: `files`, `tables`, and `numerals` for the numbers in them.
- The `command` grader: `commands` runs it, `readings` and `units` parse its output, and `selection` picks the score.
- The `cases` grader: `cases`. The `rubric` grader: `rubric`.
- The `predictions` grader: `labels`, `matching` and `metrics`.
- The `speedup` grader: `timed_calls` runs beside the code that is timed, and `differences` compares outputs.

Run folders hold copies of those graders, so the names that a released grader imports from here can never change.
`tests/evaluators/test_stored_graders.py` lists them.
"""
