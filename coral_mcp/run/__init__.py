"""One run: what the operator and the agents can do to it, and the server that keeps it going.

Start with `run.py` (`Run`, the operator's side) or `session.py` (`AgentSession`, one agent's side).

- Starting and stopping: `config`, `create`, `preflight`, `lifecycle`, `budget`, `background`, `address`.
- For the operator: `control`, `members`, `corrections`, `export`.
- For agents: `scope` (what one may see), `inbox` (what it is told), `submit`, `knowledge`, `workspaces`, `brief`.
- Grading: `grading` connects the queue to a run.
- Checks that need no lasting run: `validate`, `leaks`, `doctor`, `live_check`.
"""
