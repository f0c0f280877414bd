"""The command `coral-build`: builds a Python project's wheel, and puts what that generated beside the source.

It is installed as a module of its own, with the project's `[build-system]` in a JSON file of the same name.
"""

import importlib
import json
import os
import sys
import tempfile
import zipfile
from functools import reduce
from pathlib import Path
from typing import Any


def main() -> None:
    system = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    os.chdir(Path(os.environ["CORAL_PROJECT"], system["folder"]))
    sys.path[:0] = map(os.path.abspath, system.get("backend-path", ()))
    module, _, names = system.get("build-backend", "setuptools.build_meta:__legacy__").partition(":")
    backend: Any = reduce(getattr, filter(None, names.split(".")), importlib.import_module(module))
    with (
        tempfile.TemporaryDirectory() as scratch,
        zipfile.ZipFile(Path(scratch, backend.build_wheel(scratch))) as wheel,
    ):
        for name in wheel.namelist():
            if not name.partition("/")[0].endswith((".dist-info", ".data")) and not name.endswith("/"):
                _place(wheel, name)


def _place(wheel: zipfile.ZipFile, name: str) -> None:
    folders = [Path(each) for each in os.environ["CORAL_IMPORT_PATH"].split(os.pathsep)]
    folder = next((each for each in folders if (each / name.partition("/")[0]).exists()), folders[0])
    if name.endswith((".so", ".dylib")):
        (folder / name).unlink(missing_ok=True)  # Writing over a library would crash a process that has loaded it.
    if not (folder / name).exists():
        wheel.extract(name, folder)
