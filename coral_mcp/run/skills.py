"""Publishing and using skills, in the Agent Skills format."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from coral_mcp import text
from coral_mcp.agents.brands import load_brand
from coral_mcp.errors import Refused
from coral_mcp.run.clients import CLIENTS
from coral_mcp.run.sight import Sight
from coral_mcp.run.submit import Edit
from coral_mcp.run.workspaces import Workspaces
from coral_mcp.store import paths
from coral_mcp.store.agents import Agent
from coral_mcp.store.skills import MANIFEST, Skill
from coral_mcp.store.snapshots import FILE, LINK, PROGRAM, Entry
from coral_mcp.store.store import Store
from coral_mcp.workspace.protocol import InstallPath

NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
MAX_FILES = 200
YAML_WORDS = ("true", "false", "null", "yes", "no", "on", "off", "y", "n")


@dataclass(frozen=True)
class Used:
    skill: Skill
    files: list[str]
    folder: Path
    copied: bool


def publish_skill(
    store: Store,
    workspaces: Workspaces,
    agent: Agent,
    name: str,
    description: str,
    instructions: str,
    files: Sequence[Edit],
) -> Skill:
    """A file with no content is taken from the agent's workspace."""
    sight = Sight(store, agent)
    sight.need_knowledge()
    description, instructions = text.one_line(description, 2000), text.storable(instructions).strip()
    _check(name, description, instructions, len(files))
    limit = store.tasks.get(agent.task).spec.limits.skill
    header = f"---\nname: {name if name[0].isalpha() and name not in YAML_WORDS else json.dumps(name)}\n"
    manifest = f"{header}description: {json.dumps(description, ensure_ascii=False)}\n---\n\n{instructions}\n"
    contents = {MANIFEST: (FILE, manifest.encode())}
    total = len(contents[MANIFEST][1])
    for file in files:
        if total > limit:
            break
        path = paths.clean_path(file.path)
        if path.lower() == MANIFEST.lower():
            raise Refused(f"{MANIFEST} is written for you, from description and instructions. Leave it out of files.")
        contents[path] = _content(workspaces, agent, path, file.content)
        total += len(contents[path][1])
    if total > limit:
        raise Refused(f"The skill is larger than the limit of {text.size(limit)} (limits.skill). Leave data out of it.")
    paths.check_no_clash(contents, contents)
    store.rate_limits.count_write(agent.name, agent.task)
    with store.snapshots.limited_by(store.rate_limits.storage_check(agent.name, agent.task)):
        add = store.snapshots.add_blob
        tree = store.snapshots.add_tree(
            {path: Entry(mode, add(data), len(data)) for path, (mode, data) in contents.items()}
        )
    with store.transaction():
        if (versions := store.skills.versions(name, sight.skills_of)) and versions[-1].tree == tree:
            return versions[-1]
        skill = store.skills.publish(agent.name, name, description, instructions, tree, sight.skills_of)
        store.snapshots.commit(f"skill-{skill.id}", tree, None, agent.name, f"{name}, version {skill.version}")
        store.events.add("skill", f"published {name}, version {skill.version}", agent.name)
    return skill


def use_skill(store: Store, workspaces: Workspaces, agent: Agent, name: str, *, first_page: bool = True) -> Used:
    """A later page is the same use, so it is not counted, and does not overwrite the files again."""
    skill, workspace = Sight(store, agent).skill(name), workspaces.get(agent)
    in_home = load_brand(agent.brand, store.folder).skills if agent.spawned else None
    skills_folder = in_home or CLIENTS.get(agent.brand, CLIENTS["json"]).skills
    where, files = InstallPath(f"{skills_folder}/{skill.name}", bool(in_home)), store.snapshots.files(skill.tree)
    folder = (workspace.home if in_home else workspace.path) / where.folder
    # The user may keep a skill of their own under this name, or have edited this one.
    copied = not store.agents.workspace(agent).borrowed or workspace.can_install(
        where, [store.snapshots.files(each.tree) for each in store.skills.versions(skill.name)]
    )
    if copied and first_page:
        workspace.install(where, files)
    if first_page:
        store.events.add_read(agent.name, "skill", skill.name)
    return Used(skill, list(files), folder, copied)


def read_skill(store: Store, agent: Agent, name: str) -> str:
    """Reading the instructions counts as a use, although no file is copied."""
    skill = Sight(store, agent).skill(name)
    store.events.add_read(agent.name, "skill", skill.name)
    return manifest_of(store, skill)


def manifest_of(store: Store, skill: Skill) -> str:
    return store.snapshots.read(store.snapshots.files(skill.tree)[MANIFEST].oid).decode()


def _check(name: str, description: str, instructions: str, files: int) -> None:
    if len(name) > 64 or not NAME.fullmatch(name):
        raise Refused(
            "A skill's name is 1 to 64 lower-case letters, digits and single inner hyphens, as in local-search."
        )
    if not 0 < len(description) <= 1024:
        raise Refused("A skill's description is 1 to 1,024 characters. Say what it does and when to use it.")
    if not instructions:
        raise Refused("The instructions are empty. Write how to apply the method, or how to run the files.")
    if files > MAX_FILES:
        raise Refused(f"A skill holds up to {MAX_FILES} files. Leave some out.")


def _content(workspaces: Workspaces, agent: Agent, path: str, given: str | None) -> tuple[int, bytes]:
    if given is not None:
        return (PROGRAM if given.startswith("#!") else FILE), given.encode(errors="replace")
    workspace = workspaces.live_files(agent)
    entry = workspace.files.get(path)
    if entry is None or entry.mode == LINK:
        raise Refused(f"Your workspace has no regular, unignored file '{path}'. Check the path, or give its content.")
    return entry.mode, workspace.read(path)
