"""Short guest programs that check a sandbox or an environment."""

import ctypes
import json
import os
import platform
import sys


def nothing() -> None:
    """Starting this shows whether a back end works."""


def inventory() -> None:
    """Print one line that names the Python version and the installed packages."""
    from importlib import metadata  # Slow to import, and only this probe needs it.

    packages = sorted({f"{each.metadata['Name']} {each.version}" for each in metadata.distributions()}, key=str.lower)
    print(f"Python {platform.python_version()} with {', '.join(packages) or 'only the standard library'}")


def mount() -> None:
    """Use the folder that `CORAL_CHECK` names as an agent uses its workspace."""
    folder = os.environ["CORAL_CHECK"]
    try:
        with open(f"{folder}/from-host", "r+") as file:
            token = file.read()
        # CLIs give their own files private modes, which the host can use only if it owns the files.
        os.mkdir(f"{folder}/made", 0o700)
        with open(os.open(f"{folder}/made/draft", os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
            file.write(token)
        os.rename(f"{folder}/made/draft", f"{folder}/made/from-sandbox")
    except OSError as error:
        sys.exit(str(error))


def install() -> None:
    """Run the shell in `CORAL_SCRIPT`, and print the end of its output only if it fails."""
    import subprocess

    command = ["sh", "-ec", os.environ["CORAL_SCRIPT"]]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    if done.returncode:
        print(done.stderr[-500:].decode(errors="replace"), f"(exit code {done.returncode})")


def cuda() -> None:
    """Start CUDA's driver, and print the result as JSON."""
    # By name, since the process back end does not let /dev be listed.
    found = {"devices": sum(os.path.exists(f"/dev/{name}") for name in ("dxg", *(f"nvidia{n}" for n in range(255))))}
    try:
        driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
        found["error"] = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
        found["count"] = count.value
    except (OSError, AttributeError):
        pass
    print(json.dumps(found))


if __name__ == "__main__":  # The host runs this file by path in a new virtual environment.
    inventory()
