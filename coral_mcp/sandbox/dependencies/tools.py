"""How npm, Cargo and Go fetch a project's packages into one folder, and then find them there with no network."""

import json
import posixpath
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from coral_mcp.sandbox.protocol import Fetch
from coral_mcp.task.dependencies import ecosystem_of
from coral_mcp.workspace.diff import FileSet
from coral_mcp.workspace.snapshots import LINK


@dataclass(frozen=True)
class Tool:
    commands: tuple[str, ...]
    """What sandboxes get on their PATH. Fetching needs the first two."""
    hint: str
    """How to install it on the host."""
    in_image: str
    """The lines of `task.yaml` that put it in an image."""
    manifests: tuple[str, ...]
    """The seed's files that it reads, as patterns for the end of a path."""
    locked: str
    """Shell that fetches a lock file's packages into `$STORE`, and runs no code of theirs."""
    unlocked: str
    """The same for a manifest."""
    variables: Mapping[str, str]
    """For sandboxes. `{}` is the store."""
    prefix: tuple[str, ...]
    """Prints the folder of the real toolchain, since the command on the PATH may be a version manager's shim."""
    parts: tuple[str, ...]
    """What the commands need of that folder, which may be a home folder."""
    install_scripts: str = ""
    """Shell that runs the packages' own scripts. It never runs on the host outside a sandbox."""


_NPM = "npm {} --ignore-scripts --include=dev --no-audit --no-fund"
_CARGO = 'cargo vendor {} --respect-source-config "$STORE/vendor" >"$STORE/config.toml"'
_GO = 'GOMODCACHE="$STORE/modules" go mod download -modcacherw'
_MANIFESTS = ("package.json", "Cargo.toml", "go.mod")
TOOLS = {
    "node": Tool(
        commands=("node", "npm", "npx"),
        hint="Install Node with npm, from your system's package manager or with nvm",
        in_image="image: node:22",
        manifests=("package.json", "package-lock.json", "npm-shrinkwrap.json", ".npmrc", "*.tgz"),
        locked=_NPM.format("ci"),
        unlocked=_NPM.format("install"),
        variables={"CORAL_NODE_MODULES": "{}/seed", "npm_config_update_notifier": "false"},
        prefix=("node", "--print", "path.resolve(process.execPath, '../..')"),
        parts=("lib", "include/node"),
        install_scripts="npm rebuild",
    ),
    "rust": Tool(
        commands=("cargo", "rustc", "rustdoc", "rustfmt", "cargo-fmt", "cargo-clippy", "clippy-driver"),
        hint="Install Rust with rustup",
        in_image="image: rust:1",
        manifests=("Cargo.toml", "Cargo.lock", ".cargo/config.toml", "rust-toolchain", "rust-toolchain.toml", "*.rs"),
        locked=_CARGO.format("--locked"),
        unlocked=_CARGO.format(""),
        variables={"CARGO_HOME": "{}", "CARGO_NET_OFFLINE": "true"},
        prefix=("rustc", "--print", "sysroot"),
        parts=("lib", "libexec"),
    ),
    "go": Tool(
        commands=("go", "gofmt"),
        hint="Install Go",
        in_image="image: golang:1",
        manifests=("go.mod", "go.sum", "go.work", "go.work.sum"),
        locked=_GO,
        unlocked=_GO,
        variables={"GOMODCACHE": "{}/modules", "GOPROXY": "off"},
        prefix=("go", "env", "GOROOT"),
        parts=(".",),
    ),
}


def fetch_for(file: str, seed: FileSet) -> Fetch:
    ecosystem = ecosystem_of(file)
    patterns = TOOLS[ecosystem].manifests
    files = [
        (path, _content(path, seed))
        for path, entry in sorted(seed.files.items())
        if entry.mode != LINK and any(fnmatchcase(f"/{path}", f"*/{pattern}") for pattern in patterns)
    ]
    return Fetch(ecosystem, file, tuple(files))


def _content(path: str, seed: FileSet) -> bytes:
    if path.endswith(".rs"):  # Cargo only checks that each target exists, and an edit should not mean a new fetch.
        return b""
    if posixpath.basename(path) != "package.json":
        return seed.read(path)
    try:  # The project's own scripts need its source, and belong in the task's `build`.
        return json.dumps({**json.loads(seed.read(path)), "scripts": {}}).encode()
    except (ValueError, TypeError):
        return seed.read(path)


def script(fetch: Fetch, store: str, *, install: bool = False) -> str:
    """Shell that fetches, or runs the install scripts, in a store that has the fetch's files under `seed/`."""
    tool, (folder, name) = TOOLS[fetch.ecosystem], posixpath.split(fetch.file)
    command = tool.install_scripts if install else tool.unlocked if name in _MANIFESTS else tool.locked
    return f'STORE={shlex.quote(store)}\ncd "$STORE/seed/"{shlex.quote(folder)}\n{command}'


def variables(fetch: Fetch, store: str) -> dict[str, str]:
    return {name: value.format(store) for name, value in TOOLS[fetch.ecosystem].variables.items()}
