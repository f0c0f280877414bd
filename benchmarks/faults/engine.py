"""A Docker engine of the harness's own. The usual one only supplies the base image."""

import os
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import anyio
import psutil

from benchmarks.faults import disk, processes
from coral_mcp.sandbox.backends import open_backend
from coral_mcp.sandbox.docker import images
from coral_mcp.sandbox.protocol import Recipe

_FLAGS = (
    *("--iptables=false", "--ip6tables=false", "--ip-forward=false", "--ip-masq=false", "--bridge=none"),
    "--exec-opt=native.cgroupdriver=cgroupfs",  # systemd would not know this namespace's process ids.
)
_SHARED = (Path("/run/containerd"), Path("/run/docker"))
"""Where an engine would meet the machine's own, whatever its flags."""


class Engine:
    def __init__(self, folder: Path) -> None:
        self.host = f"unix://{folder}/docker.sock"
        self._folder = folder
        (folder / "daemon.json").write_text("{}")
        self.start()

    def start(self) -> None:
        """In a network namespace, since an engine without a bridge removes the one that it finds."""
        places = {"data-root": "data", "exec-root": "exec", "pidfile": "pid", "config-file": "daemon.json"}
        command = ["unshare", "--net", "dockerd", f"--host={self.host}", *_FLAGS]
        command += [f"--{flag}={self._folder / name}" for flag, name in places.items()]
        self._process = processes.start(command, {"PATH": os.environ["PATH"]}, self._folder.parent / "engine.log")
        processes.until(self._answers, "the engine to start")

    def end(self, how: signal.Signals) -> bool:
        running = self._process.poll() is None
        helpers = processes.descendants(lambda each: each.name() == "containerd")
        self._process.send_signal(how)
        processes.until(lambda: self._process.poll() is not None, "the engine to end")
        processes.until(lambda: not any(each.is_running() for each in helpers), "containerd to end")
        return running

    def containers(self) -> list[str]:
        return self.docker("ps", "--all", "--quiet").stdout.split()

    def docker(self, *arguments: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        return subprocess.run(["docker", "--host", self.host, *arguments], capture_output=True, text=True, check=check)

    def _answers(self) -> bool:
        if self._process.poll() is not None:
            log = (self._folder.parent / "engine.log").read_text()
            raise processes.CheckFailed(f"The harness's Docker engine did not start:\n{log[-1500:]}")
        return self.docker("version", check=False).returncode == 0


@contextmanager
def own_engine(folder: Path) -> Iterator[Engine]:
    """Call this only in a private mount namespace."""
    folder.mkdir()
    _save_base_image(archive := folder / "base.tar")
    with ExitStack() as stack:
        for each in _SHARED:
            stack.enter_context(disk.mounted(each))
        engine = Engine(folder)
        try:
            engine.docker("load", "--input", str(archive))
            yield engine
        finally:
            with suppress(subprocess.CalledProcessError):
                engine.docker("rm", "--force", *engine.containers())
            engine.end(signal.SIGTERM)
            _unmount_below(folder)


def _unmount_below(folder: Path) -> None:
    """Each start of the engine leaves mounts, which would keep its folder from being removed."""
    for mount in reversed(psutil.disk_partitions(all=True)):
        if Path(mount.mountpoint).is_relative_to(folder):
            subprocess.run(["umount", "--lazy", mount.mountpoint], capture_output=True, check=False)


def _save_base_image(archive: Path) -> None:
    tag = images.layers(Recipe(), (0, 0))[0].tag
    if subprocess.run(["docker", "image", "inspect", tag], capture_output=True, check=False).returncode:
        anyio.run(_build)
    subprocess.run(["docker", "save", "--output", archive, tag], check=True)


async def _build() -> None:
    backend = await open_backend("docker", f"faults-{os.urandom(8).hex()}", ())
    try:
        await backend.prepare(Recipe(), print)
    finally:
        await backend.close()
