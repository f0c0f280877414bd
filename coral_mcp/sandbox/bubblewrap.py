"""Sandboxes made of Linux namespaces, by the `bwrap` program."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from pathlib import Path

import anyio.to_thread

from coral_mcp.errors import SandboxError
from coral_mcp.guest.launch import seccomp
from coral_mcp.guest.launch.linux import read
from coral_mcp.guest.launch.plan import LaunchPlan
from coral_mcp.sandbox import etc, gpus, monitor
from coral_mcp.sandbox.host import HostBackend
from coral_mcp.sandbox.mounts import Mount
from coral_mcp.sandbox.protocol import Gap, Sandbox, SandboxSpec

_SCRATCH = "/tmp/coral-scratch"
_ISOLATION = (
    *("--unshare-all", "--unshare-user", "--hostname", "sandbox", "--cap-drop", "ALL"),
    *("--die-with-parent", "--as-pid-1", "--proc", "/proc", "--dev", "/dev"),
)


class BubblewrapBackend(HostBackend):
    name = "bubblewrap"

    def __init__(self, owner: str, hidden: Sequence[Path]) -> None:
        if (program := shutil.which("bwrap")) is None:
            raise SandboxError("'bwrap' is not on the PATH. On Linux, install the package 'bubblewrap'.")
        super().__init__(owner, hidden)
        self._program = program
        version = subprocess.run([program, "--version"], capture_output=True, text=True, check=False).stdout
        self._limits_scratch = _version(version) >= (0, 8)  # Ubuntu 22.04 has 0.6.
        # Older kernels count all of a user's processes together, and none counts root's.
        self._counts_processes = os.getuid() != 0 and _version(os.uname().release) >= (5, 14)

    @property
    def gaps(self) -> tuple[Gap, ...]:
        text = monitor.gap(counts_processes=self._counts_processes)
        if not self._limits_scratch:
            text += " This bwrap is too old to limit scratch space, so only the size of each file is limited."
        return (Gap("limits", text),)

    def _advice(self) -> str:
        if os.getuid() and _sysctl("kernel/apparmor_restrict_unprivileged_userns") == "1":
            profile = f"abi <abi/4.0>, profile bwrap {os.path.realpath(self._program)} flags=(unconfined) {{ userns, }}"
            return (
                "AppArmor forbids bwrap to make user namespaces, as on Ubuntu 24.04 and later. Allow it with: "
                f"echo {shlex.quote(profile)} | sudo tee /etc/apparmor.d/bwrap "
                "&& sudo apparmor_parser -r /etc/apparmor.d/bwrap"
            )
        need = "bwrap needs unprivileged user namespaces"
        if os.path.exists("/.dockerenv") or os.path.exists("/run/.containerenv"):
            return f"{need} and a /proc of its own, which most containers forbid. Use --sandbox process."
        for name, value in (("kernel/unprivileged_userns_clone", 1), ("user/max_user_namespaces", 15000)):
            if _sysctl(name) == "0":
                return f"{need}. Allow them with: sudo sysctl -w {name.replace('/', '.')}={value}"
        return f"{need}: allow them, or choose another --sandbox."

    @asynccontextmanager
    async def start(self, spec: SandboxSpec) -> AsyncIterator[Sandbox]:
        limits = {"NPROC": spec.resources.processes} if self._counts_processes else {}
        if not self._limits_scratch:
            limits["FSIZE"] = spec.resources.disk
        gpu = await self._gpu_access(spec.resources)
        command = await anyio.to_thread.run_sync(self._wrapper, spec, gpu)
        plan: LaunchPlan = {"scratch": _SCRATCH, "rlimits": limits, "hide_keys": seccomp.supported()}
        async with self._launch(command, spec, plan, gpu) as sandbox:
            yield sandbox

    def _wrapper(self, spec: SandboxSpec, gpu: gpus.GpuAccess) -> list[str]:
        size = ["--size", str(spec.resources.disk)] if self._limits_scratch else []
        scratch = [*size, "--tmpfs", "/tmp", *size, "--tmpfs", "/dev/shm"]
        if self._limits_scratch:  # In a user namespace of its own, a guest could mount more.
            scratch.append("--disable-userns")
        mounts = etc.as_one_mount(self._mounts(spec, gpu), self._system)
        devices = [word for device in gpu.devices for word in ("--dev-bind", device, device)]
        return [self._program, *_ISOLATION, *scratch, *devices, *_mount_arguments(mounts), "--"]


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def _sysctl(name: str) -> str:
    return read(f"/proc/sys/{name}").decode().strip()


def _mount_arguments(mounts: list[Mount]) -> Iterator[str]:
    read_only = ["/dev", "/"]
    for mount in mounts:
        path = str(mount.path)
        if mount.access == "hidden" and mount.source.is_dir():
            yield from ("--tmpfs", path)
            read_only.append(path)
        elif mount.access == "hidden":
            yield from ("--ro-bind", os.devnull, path)
        elif path.count("/") == 1 and mount.source != mount.path and mount.source.is_relative_to("/usr"):
            yield from ("--symlink", str(mount.source), path)
        else:
            yield from ("--bind" if mount.access == "writable" else "--ro-bind", str(mount.source), path)
    for path in read_only:
        yield from ("--remount-ro", path)
