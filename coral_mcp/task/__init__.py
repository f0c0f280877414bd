"""What a task is, and how it is read from disk.

Start at `load.py`, which returns a `Task` (`task.py`). Its settings are a `TaskSpec` (`spec.py`, the model of
`task.yaml`). `readers.py` is the registry of task formats, and `graders.py` that of the reusable graders.
`scaffold.py` writes new tasks for `coral-mcp init`, from what `project.py` and `survey.py` find in a repository.
"""
