"""The ignore rules of one agent's workspace."""

from dataclasses import replace
from pathlib import Path

from coral_mcp.store.git_rules import GitRules
from coral_mcp.store.ignore import Carried, Ignore, OuterRules, negations_in
from coral_mcp.store.live_folder import Scan
from coral_mcp.store.seed import gitignores_in
from coral_mcp.store.snapshots import Files, Snapshots


class WorkspaceRules:
    """The seed's rules, those carried over checkouts and, in a folder that the user lent, the user's own."""

    def __init__(
        self, snapshots: Snapshots, seed: Files, carried: Carried, user: GitRules, borrowed: Path | None
    ) -> None:
        self.carried = carried
        self._snapshots, self._seed, self._user, self._borrowed = snapshots, seed, user, borrowed
        self._seed_rules = gitignores_in(snapshots, seed)

    def current(self) -> Ignore:
        return self._ignore(self.carried)

    def carried_after_checkout(self, before: Scan, target: Files) -> Carried:
        """What keeps the ignored files ignored, and all of `target` tracked, whatever `.gitignore` files it has."""
        old = before.gitignores
        staying = {folder: text for folder, text in old.items() if f"{folder}.gitignore" not in before.files}
        arriving = gitignores_in(self._snapshots, target)
        new = staying | arriving
        rules = self.current().carried_over(before.ignored, old, new)
        carried = Carried(rules, sorted(negations_in(arriving)) if rules else [])
        ignore = self._ignore(carried)
        added = target.keys() - self._seed.keys()
        return replace(carried, tracked=sorted(path for path in added if ignore.skips_file(path, new)))

    def _ignore(self, carried: Carried) -> Ignore:
        user = self._user
        # An agent can empty `.git/info/exclude`, so the rules from when the folder was lent still apply.
        user_rules: list[OuterRules] = [user.rules]
        if self._borrowed and (latest := user.reread(self._borrowed)) != user.rules:
            user_rules.append(latest)
        return Ignore(self._seed_rules, [*self._seed, *user.tracked], user_rules, user.ignore_case, carried)
