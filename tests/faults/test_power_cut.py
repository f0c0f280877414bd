"""What a run has acknowledged is flushed to disk, so that a power cut cannot lose it."""

import shutil
import subprocess
import sys

from coral_mcp import locations
from tests.support.runs import environment, write_task

# Prints the inodes that were flushed. It has a process of its own, since it watches `os`.
CREATE_A_RUN = """
import os, sys
from coral_mcp import Run

flushed, fsync = [], os.fsync
os.fsync = lambda descriptor: (flushed.append(os.fstat(descriptor).st_ino), fsync(descriptor))
Run.create(sys.argv[1], run_dir=sys.argv[2]).add_agents("mine:1")
print(*flushed)
"""


def test_a_new_run_flushes_its_folder_and_its_copies_of_the_grader_and_of_a_brand(tmp_path):
    run, brands = tmp_path / "new/folders/run", tmp_path / "config/coral-mcp/brands"
    brands.mkdir(parents=True)
    shutil.copy(locations.bundled("agent_configs") / "tuner.yaml", brands / "mine.yaml")
    command = [sys.executable, "-c", CREATE_A_RUN, write_task(tmp_path / "task"), run]
    printed = subprocess.check_output(command, env=environment(XDG_CONFIG_HOME=str(tmp_path / "config")), text=True)
    files = [run / ".gitignore", run / "tasks/toy/grader/grade.py", run / "brands/mine.yaml"]
    needed = {path for file in files for path in (file, *file.parents) if path.is_relative_to(tmp_path)}
    assert {path for path in needed if str(path.stat().st_ino) not in printed.split()} == set()
