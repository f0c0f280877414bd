"""Opens a back end by name, and checks in a real sandbox that its mounts and GPUs work."""

import json
import pkgutil
import secrets
import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import anyio
import anyio.to_thread

from coral_mcp import text
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import SandboxError
from coral_mcp.sandbox import BACKENDS, launcher
from coral_mcp.sandbox.protocol import Backend, Environment, SandboxSpec

_RUN_DIR_ADVICE = "Choose a --run-dir on a local disk, or another --sandbox."
_ENGINE_ADVICE = (
    "The engine must see this machine's folders at the same paths. In Docker Desktop, add the folder under Settings, "
    "Resources, File sharing; Docker from a snap sees only your home; and an engine outside this container sees none. "
)
_TOOLKIT_ADVICE = (
    "Install the NVIDIA Container Toolkit and restart the engine, or use --sandbox bubblewrap. Podman must be 5.4 or "
    "later, and needs: sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"
)
_DRIVER_ADVICE = "Check that CUDA works in this shell, with libcuda.so.1 under /usr or on LD_LIBRARY_PATH."


async def open_backend(name: str, owner: str, hidden: Sequence[Path]) -> Backend:
    """Open `auto` or one of `BACKENDS`. No sandbox sees the `hidden` paths, unless its spec names them.

    `owner` identifies the run. Whatever an earlier server with the same owner left behind is removed.
    """
    if name == "auto":
        return await _first_that_works(owner, hidden)
    if name not in BACKENDS:
        suggestion = text.did_you_mean(name, ("auto", *BACKENDS))
        raise SandboxError(f"There is no sandbox '{text.one_line(name)}'. {suggestion}")
    backend_class = await anyio.to_thread.run_sync(pkgutil.resolve_name, BACKENDS[name])
    try:
        backend: Backend = await backend_class.open(owner, hidden)
    except SandboxError as error:
        raise SandboxError(f"The {name} sandbox does not work here. {error}") from error
    return backend


async def probe(name: str) -> str | None:
    """Why a back end does not work on this machine, or None if it does."""
    try:
        backend = await open_backend(name, f"probe-{secrets.token_hex(8)}", ())
    except SandboxError as error:
        return str(error)
    await backend.close()
    return None


async def _first_that_works(owner: str, hidden: Sequence[Path]) -> Backend:
    reasons = []
    for name in BACKENDS:
        try:
            return await open_backend(name, owner, hidden)
        except SandboxError as error:
            reasons.append(str(error))
    raise SandboxError("\n".join(reasons))


async def check_mount(backend: Backend, environment: Environment, place: Path) -> None:
    """The host and a sandbox must each be able to use what the other writes in a folder under `place`."""
    token = secrets.token_hex(8)
    folder = await in_thread(_write_token, place, token)
    advice = (_ENGINE_ADVICE if backend.name == "docker" else "") + _RUN_DIR_ADVICE
    try:
        env = {"CORAL_CHECK": str(folder)}
        spec = SandboxSpec(environment, "probes:mount", launcher.PROBE_RESOURCES, writable=(folder,), env=env)
        try:
            await launcher.output(backend, spec)
        except SandboxError as error:
            raise type(error)(f"A {backend.name} sandbox cannot write in {place}. {error}\n{advice}") from error
        await in_thread(_read_token_back, folder, token, advice)
    finally:
        with anyio.CancelScope(shield=True):
            await in_thread(shutil.rmtree, folder, ignore_errors=True)


def _write_token(place: Path, token: str) -> Path:
    try:
        folder = Path(tempfile.mkdtemp(prefix=".check-", dir=place))
        (folder / "from-host").write_text(token)
    except OSError as error:
        raise SandboxError(f"Cannot write in {place}: {error.strerror}. Choose another --run-dir.") from error
    return folder


def _read_token_back(folder: Path, token: str, advice: str) -> None:
    try:
        if (folder / "made/from-sandbox").read_text() != token:
            raise SandboxError(f"What a sandbox writes in {folder.parent} does not reach this machine. {advice}")
        shutil.rmtree(folder)
    except PermissionError as error:
        raise SandboxError(
            f"What a sandbox writes in {folder.parent} belongs to another user, so you cannot read or delete it. "
            f"The file system or the container engine changes user ids. {_RUN_DIR_ADVICE}"
        ) from error
    except OSError as error:
        raise SandboxError(f"Cannot use what a sandbox wrote in {folder.parent}: {error.strerror}. {advice}") from error


async def check_gpus(backend: Backend, environment: Environment, count: int) -> str | None:
    """CUDA must start in a sandbox, and find its own GPUs only. Returns a warning if there is no library to try."""
    spec = SandboxSpec(environment, "probes:cuda", replace(launcher.PROBE_RESOURCES, gpus=count))
    where, fix = f"a {backend.name} sandbox", _TOOLKIT_ADVICE if backend.name == "docker" else _DRIVER_ADVICE
    try:
        found = json.loads((await launcher.output(backend, spec)).splitlines()[-1])
    except SandboxError as error:
        raise type(error)(f"No GPU could be given to {where}. {error}\n{fix}") from error
    if not found["devices"]:
        raise SandboxError(f"The GPU's device did not appear in {where}. {fix}")
    if "error" not in found:
        return f"libcuda.so.1 does not load in {where}, so CUDA works only if the task brings its own. {fix}"
    if found["error"]:
        raise SandboxError(f"CUDA fails to start in {where}, with error {found['error']}. {fix}")
    if found["count"] != count:
        raise SandboxError(f"CUDA finds {text.plural(found['count'], 'GPU')} in {where}, and not {count}. {fix}")
    return None
