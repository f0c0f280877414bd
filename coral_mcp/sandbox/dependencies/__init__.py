"""Installs what a task's `dependencies` list. Everything is read from the seed, so an attempt cannot change it.

`python` and `tools` turn the seed's files into the `ProjectRecipe` that every back end takes. Docker builds it in
layers, and the other back ends use `on_host`. In a sandbox, `coral_mcp.guest.project` connects it to the code there.
"""
