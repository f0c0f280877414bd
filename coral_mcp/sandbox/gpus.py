"""This machine's NVIDIA GPUs, and the parts of their driver that a sandbox on the host needs."""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from coral_mcp import text
from coral_mcp.errors import SandboxError

_TIMEOUT = 60
_WSL_DEVICE = "/dev/dxg"
_UNIFIED_MEMORY = "/dev/nvidia-uvm"
_SHARED_DEVICES = ("/dev/nvidiactl", _UNIFIED_MEMORY, "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")
# Where Kubernetes, WSL and NixOS put the driver.
_PROGRAMS = ("/usr/local/nvidia/bin", "/usr/lib/wsl/lib")
_LIBRARIES = ("/usr/local/nvidia/lib64", "/usr/local/nvidia/lib", "/usr/lib/wsl/lib", "/run/opengl-driver/lib")
_TOOLKIT = "/usr/local/cuda/bin"
# CUDA and NCCL read the state of the kernel modules, the memory's layout and the PCI topology.
_SYSFS = ("/sys/module", "/sys/devices", "/sys/bus/pci", "/sys/class/pci_bus")


@dataclass(frozen=True)
class Gpu:
    index: str
    """As nvidia-smi counts. In a container it often differs from the number in the device's name."""
    device: str
    uuid: str = ""
    model: str = "GPU"
    partitioned: bool = False

    @property
    def id(self) -> str:
        return self.uuid or self.index


@dataclass(frozen=True)
class GpuAccess:
    """What a sandbox on the host is given, so that it can use some GPUs."""

    devices: tuple[str, ...] = ()
    read_only: tuple[Path, ...] = ()
    programs: tuple[str, ...] = ()
    """Folders for the PATH."""
    libraries: tuple[str, ...] = ()
    uuids: tuple[str, ...] = ()

    def variables(self, *, others_absent: bool) -> dict[str, str]:
        """If the sandbox sees no other GPU, leave CUDA_VISIBLE_DEVICES unset, since some programs reject UUIDs."""
        variables = {"LD_LIBRARY_PATH": ":".join(self.libraries)}
        if not others_absent or _WSL_DEVICE in self.devices:
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(self.uuids)
        return {name: value for name, value in variables.items() if value}


def installed() -> list[Gpu]:
    """Blocks, for seconds on a large machine."""
    if not (program := _nvidia_smi()):
        numbers = sorted(int(path.name[6:]) for path in Path("/dev").glob("nvidia*") if path.name[6:].isdigit())
        return [Gpu(str(index), f"/dev/nvidia{number}") for index, number in enumerate(numbers)]
    fix = "Check the NVIDIA driver: 'nvidia-smi' must work in this shell."
    try:
        done = subprocess.run([program, "-q", "-x"], capture_output=True, timeout=_TIMEOUT, check=False)
        listed = ElementTree.fromstring(done.stdout).findall("gpu")
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SandboxError(f"nvidia-smi did not answer: {error}. {fix}") from error
    except ElementTree.ParseError as error:
        output = text.one_line((done.stdout + done.stderr).decode(errors="replace"), 300)
        raise SandboxError(f"nvidia-smi lists no GPUs. It says: {output} {fix}") from error
    return [gpu for index, each in enumerate(listed) if os.path.exists((gpu := _parse(index, each)).device)]


def _parse(index: int, element: ElementTree.Element) -> Gpu:
    minor = element.findtext("minor_number", "")
    device = f"/dev/nvidia{minor}" if minor.isdigit() else _WSL_DEVICE
    partitioned = element.findtext("mig_mode/current_mig") == "Enabled"
    return Gpu(str(index), device, element.findtext("uuid", ""), element.findtext("product_name", "GPU"), partitioned)


def usable(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Those that CUDA_VISIBLE_DEVICES allows. As in CUDA, its list ends at the first entry that names none."""
    allowed = list(gpus)
    if (names := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        allowed = []
        for name in names.split(","):
            if (gpu := _named(gpus, name.strip())) is None or gpu in allowed:
                break
            allowed.append(gpu)
    return [gpu for gpu in allowed if not gpu.partitioned]


def _named(gpus: Sequence[Gpu], name: str) -> Gpu | None:
    found = [gpu for gpu in gpus if name == gpu.index or (name.startswith("GPU-") and gpu.uuid.startswith(name))]
    return found[0] if len(found) == 1 else None


def describe(gpus: Sequence[Gpu]) -> str:
    """A sentence on how many can be used, and why not the rest."""
    if not gpus:
        return "This machine has no NVIDIA GPU."
    sentence = f"This machine has {text.plural(len(gpus), 'GPU')}"
    if partitioned := sum(gpu.partitioned for gpu in gpus):
        sentence += f", {partitioned} of them split by MIG, which is not supported"
    if (count := len(usable(gpus))) < len(gpus) - partitioned:
        sentence += f", and CUDA_VISIBLE_DEVICES='{text.one_line(os.environ['CUDA_VISIBLE_DEVICES'])}' leaves {count}"
    return f"{sentence}."


def access(gpus: Sequence[Gpu], count: int, ids: Sequence[str]) -> GpuAccess:
    """Access to the GPUs with these indexes or UUIDs, or without any, to the first usable ones. Blocks."""
    chosen = [gpu for name in ids if (gpu := _named(gpus, name))] if ids else usable(gpus)[:count]
    if len(chosen) < count:
        which = f" ({text.one_line(', '.join(ids))})" if ids else ""
        raise SandboxError(f"A sandbox needs {text.plural(count, 'GPU')}{which}. {describe(gpus)}")
    if not os.path.exists(_UNIFIED_MEMORY) and (loader := shutil.which("nvidia-modprobe")):
        # CUDA would do this on its first use after a boot, but is not allowed to in a sandbox.
        subprocess.run([loader, "-u", "-c=0"], capture_output=True, check=False)
    devices = dict.fromkeys([*(gpu.device for gpu in chosen), *filter(os.path.exists, _SHARED_DEVICES)])
    if denied := [device for device in devices if not os.access(device, os.R_OK | os.W_OK)]:
        raise SandboxError(f"You may not use the GPU's device {denied[0]}. Join the group that 'ls -l' shows for it.")
    libraries, program = _library_folders(), _nvidia_smi()
    # The driver's files alone, since the user's LD_LIBRARY_PATH may lead to a private folder.
    files = [file for folder in libraries for file in Path(folder).iterdir() if re.match("lib(cuda|nv)", file.name)]
    shown = (*map(Path, _SYSFS), *files, *([Path(program)] if program else []))
    programs = (*([os.path.dirname(program)] if program else []), *filter(os.path.isdir, [_TOOLKIT]))
    uuids = tuple(gpu.uuid for gpu in chosen if gpu.uuid)
    return GpuAccess(tuple(devices), tuple(filter(Path.exists, shown)), programs, libraries, uuids)


def _nvidia_smi() -> str | None:
    found = shutil.which("nvidia-smi", path=":".join((os.environ.get("PATH", os.defpath), *_PROGRAMS)))
    return found and os.path.abspath(found)


def _library_folders() -> tuple[str, ...]:
    """Those with the driver in them. The toolkit's stubs are for linking only."""
    folders = dict.fromkeys(map(os.path.normpath, (*os.environ.get("LD_LIBRARY_PATH", "").split(":"), *_LIBRARIES)))
    real = (each for each in folders if os.path.isabs(each) and os.path.basename(each) != "stubs")
    return tuple(each for each in real if os.path.exists(f"{each}/libcuda.so.1"))
