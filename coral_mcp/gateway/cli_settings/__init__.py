"""Reads the user's own CLI settings, so that a spawned agent uses the provider that the bare CLI would.

`host` loads the variables and files that a brand lists. Each other module is the `SettingsReader` of one CLI whose
rules are too involved for a brand file's templates.
"""
