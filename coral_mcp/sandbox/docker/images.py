"""Builds a recipe as a chain of images, each named by a hash of what went into it."""

import collections
import hashlib
import io
import os
import shlex
import tarfile
import tempfile
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from importlib import metadata
from pathlib import Path, PurePosixPath
from typing import IO

import anyio.from_thread
import anyio.to_thread
import docker
import docker.errors
import jinja2

from coral_mcp import text
from coral_mcp.errors import SandboxError
from coral_mcp.sandbox import cache, indexes, launcher
from coral_mcp.sandbox.dependencies import tools
from coral_mcp.sandbox.docker import build_settings, engine, task_dockerfile
from coral_mcp.sandbox.docker.engine import failing_to
from coral_mcp.sandbox.protocol import Fetch, FileContents, Program, Progress, ProjectRecipe, Recipe, SystemRecipe
from coral_mcp.task.dockerfile import Dockerfile

PYTHON = "/opt/coral/venv/bin/python"
GUESTS = Path("/opt/coral/guests")
_TEMPLATES = Path(__file__).with_name("templates")
_STEP = ("step.sh", "settings.sh")
_MILESTONES = ("Fetched ", "Resolved ", "Installed ", "added ", "Status: ", "Pulling from ")


@dataclass(frozen=True)
class Layer:
    tag: str
    contents: str
    """What it adds, for progress messages."""
    files: Mapping[str, bytes]
    dockerfile: Path | None = None
    """The task's own, built from its folder instead of `files`."""


@asynccontextmanager
async def built(api: docker.APIClient, recipe: Recipe, user: tuple[int, int], progress: Progress) -> AsyncIterator[str]:
    """Yield the image to run. `prune` leaves it alone until the block ends."""
    chain = await anyio.to_thread.run_sync(layers, recipe, user)
    if recipe.system.dockerfile:
        chain.insert(0, await anyio.to_thread.run_sync(_settings_layer))
    with ExitStack() as held:
        for layer in chain:
            await anyio.to_thread.run_sync(held.enter_context, cache.in_use(layer.tag))
            async with cache.locked(layer.tag):
                await anyio.to_thread.run_sync(_ensure, api, layer, progress, abandon_on_cancel=True)
        yield chain[-1].tag


def layers(recipe: Recipe, user: tuple[int, int]) -> list[Layer]:
    chain = _system_layers(recipe.system)
    root = chain[-1]
    chain += _program_layers(root, recipe.programs)
    top, packages = chain[-1], _package_layers(root, recipe)
    chain += packages
    if packages and recipe.programs:  # Copied on top, so that a CLI is installed once for all tasks.
        arguments = [packages[-1].tag, "/opt/coral/venv", *map(_store, recipe.project.fetches)]
        chain.append(_layer("packages", top.tag, f"{top.contents} and the task's packages", arguments, {}))
    files = launcher.guest_sources() | _scripts("guests.sh")
    return [*chain, _layer("guests", chain[-1].tag, "the sandbox's own programs", list(map(str, user)), files)]


def variables(project: ProjectRecipe) -> dict[str, str]:
    found = project.variables
    for fetch in project.fetches:
        found |= tools.variables(fetch, _store(fetch))
    return found


def _store(fetch: Fetch) -> str:
    return f"/opt/coral/dependencies/{fetch.ecosystem}"


def _package_layers(root: Layer, recipe: Recipe) -> list[Layer]:
    chain, project = [root], recipe.project
    for fetch in project.fetches:
        tool, store = tools.TOOLS[fetch.ecosystem], _store(fetch)
        missing = f"Add the toolchain to task.yaml, as with '{tool.in_image}'. {fetch.file} needs"
        steps = [tools.script(fetch, store), tools.script(fetch, store, install=True), f"chmod -R a+rX {store}"]
        script = "\n".join([*_script((), tool.commands[:2], missing), *steps])
        files = _scripts(*_STEP) | _project_files(fetch.files)
        chain.append(_layer("fetch", chain[-1].tag, f"the packages of {fetch.file}", [script], files, f"{store}/seed"))
    if recipe.requirements or project.python:
        wanted = indexes.requirement_arguments(recipe.requirements)
        own = [indexes.PROJECT_ARGUMENT, "--overrides=overrides.txt"] if project.python else []
        files = _scripts(*_STEP, "requirements.sh") | _project_files(project.python)
        names, arguments = indexes.describe(wanted, project=bool(own)), [metadata.version("uv"), *own, *wanted]
        chain.append(_layer("requirements", chain[-1].tag, names, arguments, files, "/opt/coral/python" if own else ""))
    return chain[1:]


def _project_files(files: FileContents) -> dict[str, bytes]:
    return {f"project/{name}": content for name, content in files}


def _system_layers(system: SystemRecipe) -> list[Layer]:
    chain = [_own_layer(system.dockerfile)] if system.dockerfile else []
    own = chain[0].tag if chain else system.image
    base = own or os.environ.get("CORAL_MCP_BASE_IMAGE") or "debian:trixie-slim"
    if len(base.split()) != 1:
        raise SandboxError(f"CORAL_MCP_BASE_IMAGE must name one image, not '{text.one_line(base)}'.")
    scripts = _scripts(*_STEP, "base.sh", *(["inherit.sh"] if own else []))
    chain.append(_layer("base", base, f"Python and shell tools on {base}", [own] if own else [], scripts))
    if system.setup or system.programs:
        script = _script(system.setup, system.programs, "The task needs this program. Install it under 'setup':")
        chain.append(_layer("setup", chain[-1].tag, "the task's set-up", script, _scripts(*_STEP)))
    return chain


def _own_layer(dockerfile: Path) -> Layer:
    def identity(path: Path) -> object:
        if path.is_symlink():
            return os.readlink(path)
        if path.is_dir():
            return None
        with path.open("rb") as content:
            return hashlib.file_digest(content, "sha256").hexdigest(), path.stat().st_mode & 0o100

    root = dockerfile.parent
    files = [(str(path.relative_to(root)), identity(path)) for path in sorted(root.rglob("*"))]
    return Layer(f"coral-mcp:task-{cache.digest(dockerfile.name, files)}", "the task's Dockerfile", {}, dockerfile)


def _program_layers(root: Layer, programs: Sequence[Program]) -> list[Layer]:
    chain = [root]
    if any(program.needs_node for program in programs):
        chain.append(_layer("node", root.tag, "Node", [], _scripts(*_STEP, "node.sh")))
    for program in programs:
        arguments, scripts = _install(program), _scripts(*_STEP)
        if program.needs_node:
            arguments, scripts = [program.command, *arguments], scripts | _scripts("cli.sh")
        chain.append(_layer("program", chain[-1].tag, program.command, arguments, scripts))
    return chain[1:]


def _install(program: Program) -> list[str]:
    check = f"command -v {shlex.quote(program.command)} || {{ echo 'That did not install the command.'; exit 1; }}"
    return ["\n".join([*_steps(program.install), check])]


def _script(lines: Sequence[str], commands: Sequence[str], error_message: str) -> list[str]:
    names = map(shlex.quote, commands)
    checks = [f"command -v {name} || {{ echo {shlex.quote(error_message)} {name}; exit 1; }}" for name in names]
    return ["\n".join([*_steps(lines), *checks])]


def _steps(lines: Sequence[str]) -> list[str]:
    update = ["apt-get update"] if any("apt" in line for line in lines) else []
    # `sh -e` ignores a failure inside `a && b`, but not that of a subshell.
    return [f"(\n{line}\n)" for line in (*update, *lines)]


def _scripts(*names: str) -> dict[str, bytes]:
    return {name: (_TEMPLATES / name).read_bytes() for name in names}


def _layer(
    kind: str, parent: str, contents: str, arguments: Sequence[str], files: dict[str, bytes], project: str = ""
) -> Layer:
    """`project` is where the files under `project/` go."""
    template = jinja2.Template((_TEMPLATES / "Dockerfile.j2").read_text(), trim_blocks=True)
    scripts = [name for name in files if "/" not in name]
    dockerfile = template.render(layer=kind, parent=parent, arguments=arguments, files=scripts, project=project)
    files = {"Dockerfile": dockerfile.encode(), **files}
    return Layer(f"coral-mcp:{kind}-{cache.digest(files)}", contents, files)


def _ensure(api: docker.APIClient, layer: Layer, progress: Progress) -> None:
    with failing_to(f"build an image with {layer.contents}"):
        try:
            api.inspect_image(layer.tag)  # type: ignore[no-untyped-call]
        except docker.errors.NotFound:
            progress(f"Building an image with {layer.contents}")
            for line in _build(api, layer):
                if line.startswith(_MILESTONES):
                    progress(f"  {text.one_line(line)}")


def _build(api: docker.APIClient, layer: Layer) -> Iterator[str]:
    if layer.dockerfile:
        files = _task_context(layer.dockerfile, layer.tag, _settings_layer().tag)
        arguments = _platform(api) | {"FTP_PROXY": build_settings.for_a_dockerfile(layer.dockerfile.parent)}
    else:
        files = _context(layer)
        arguments = {"FTP_PROXY": build_settings.for_our_steps()}
    with files as context:
        events = api.build(
            fileobj=context,
            custom_context=True,
            dockerfile=layer.dockerfile.name if layer.dockerfile else None,
            tag=layer.tag,
            buildargs=arguments,
            network_mode="host",  # A proxy or index on the host's loopback or VPN is out of a bridge's reach.
            rm=True,
            forcerm=True,
            decode=True,
        )
    recent: collections.deque[str] = collections.deque(maxlen=25)
    failure = None
    for event in events:
        anyio.from_thread.check_cancelled()
        output = (event.get("stream") or event.get("status") or "").replace("\x1b[91m", "").replace("\x1b[0m", "")
        lines = [line for line in output.splitlines() if line.strip()]
        recent += lines
        failure = event.get("error", failure)
        yield from lines
    if failure:
        log = text.printable("\n".join([*recent, text.one_line(failure, 400)]))
        raise SandboxError(
            f"Could not build an image with {layer.contents}. Check that, the task's image or "
            f"CORAL_MCP_BASE_IMAGE, and your index and proxy settings. The build ended with:\n{log}"
        )


def _settings_layer() -> Layer:
    """What a task's Dockerfile needs for the host's settings. In its context, `COPY . .` would take these too."""
    dockerfile = b"FROM scratch\nCOPY settings.sh certificates.pem /opt/coral/\nCOPY cargo /.cargo/\n"
    files = {"Dockerfile": dockerfile, "certificates.pem": build_settings.certificates(), **_scripts("settings.sh")}
    return Layer(f"coral-mcp:settings-{cache.digest(files)}", "the host's certificates", files)


def _platform(api: docker.APIClient) -> dict[str, str]:
    """The arguments that BuildKit sets."""
    architecture = api.version()["Arch"]
    values = {"OS": "linux", "ARCH": architecture, "PLATFORM": f"linux/{architecture}"}
    return {side + name: value for side in ("BUILD", "TARGET") for name, value in values.items()}


@contextmanager
def _context(layer: Layer) -> Iterator[IO[bytes]]:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in {"certificates.pem": build_settings.certificates(), **layer.files}.items():
            _add(archive, name, content)
        # Cargo takes mirrors only from files, and looks for one in each folder above its own.
        link = tarfile.TarInfo("cargo/config.toml")
        link.type, link.linkname = tarfile.SYMTYPE, f"{build_settings.FOLDER}/cargo.toml"
        archive.addfile(link)
    buffer.seek(0)
    yield buffer


@contextmanager
def _task_context(file: Path, tag: str, settings_image: str) -> Iterator[IO[bytes]]:
    dockerfile = Dockerfile.read(file)
    executables = task_dockerfile.executables(dockerfile)

    def readable(entry: tarfile.TarInfo) -> tarfile.TarInfo:
        """Sandboxes do not run as the files' owner."""
        path = PurePosixPath(entry.name)
        named = any(fnmatchcase(str(each), pattern) for pattern in executables for each in (path, *path.parents))
        entry.mode = 0o755 if named or entry.mode & 0o100 else 0o644
        return entry

    with tempfile.TemporaryFile() as buffer:
        with tarfile.open(fileobj=buffer, mode="w") as archive:
            for path in sorted(set(file.parent.iterdir()) - {file}):
                archive.add(path, path.name, filter=readable)
            rewritten = task_dockerfile.rewrite(dockerfile, tag, settings_image)
            _add(archive, file.name, rewritten.encode(errors="surrogateescape"))
        buffer.seek(0)
        yield buffer


def _add(archive: tarfile.TarFile, name: str, content: bytes) -> None:
    entry = tarfile.TarInfo(name)
    entry.size = len(content)
    archive.addfile(entry, io.BytesIO(content))


def still_to_build(recipe: Recipe) -> list[str]:
    """What each missing layer adds. The last layer, of guest programs, takes seconds and is left out."""
    with closing(engine.connect()) as api, engine.failing_to("list its images"):
        # Podman puts a registry's name before each.
        tags = {tag.rpartition("/")[2] for image in api.images("coral-mcp") for tag in image.get("RepoTags") or ()}
    return [layer.contents for layer in layers(recipe, (0, 0))[:-1] if layer.tag not in tags]
