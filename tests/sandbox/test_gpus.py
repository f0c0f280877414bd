"""On device nodes and a stand-in driver. No real GPU is used."""

import json
from contextlib import AsyncExitStack, nullcontext
from types import SimpleNamespace

import anyio
import pytest

from coral_mcp.errors import SandboxError
from coral_mcp.sandbox import gpus
from coral_mcp.sandbox.gpu_pool import GpuPool
from coral_mcp.sandbox.protocol import Environment, Resources, SandboxSpec
from tests.support import runs
from tests.support.backends import require
from tests.support.fake_machine import gpu_box, machine
from tests.support.runs import coral, coral_json, eventually, write_files, write_task

MINORS = (5, 2, 7, 3)
"""In nvidia-smi's order."""
LOOK = """
import ctypes, glob, os, subprocess

def run():
    assert ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    subprocess.run(["nvidia-smi"], check=True, capture_output=True)
    mine = []
    for minor in range(16):
        try:
            os.close(os.open(f"/dev/nvidia{minor}", os.O_RDWR))
            mine.append(minor)
        except OSError:
            pass
    return int("".join(map(str, mine)))
"""
# As on Linux 6.8, where Landlock knows nothing of Unix sockets and the filter must refuse them.
OLDER_KERNEL = "from coral_mcp.guest.launch import landlock as l; v = min(l.version(), 4); l.version = lambda: v"


@pytest.fixture(scope="module")
def box(tmp_path_factory):
    return gpu_box(tmp_path_factory.mktemp("box"), MINORS)


def gpu_task(folder, count=1, **settings):
    return write_task(folder / "task", seed={"solution.py": LOOK}, limits={"gpus": count}, **settings)


def looking_brand(folder):
    """Its agents write down their GPUs, and then stay."""
    script = "import solution, time; open('mine', 'w').write(str(solution.run())); time.sleep(600)"
    brand = {"command": "python3", "start": ["-B", "-c", script, "{{ prompt }}"], "description": "Looks"}
    return write_files(folder, {"looker.yaml": json.dumps(brand)}) / "looker.yaml"


def gpus_of_agents(server, count):
    with server.store() as store:
        files = [store.agents.workspace(each).path / "mine" for each in store.agents.all() if each.spawned]

    def written():
        found = [int(text) for file in files if file.exists() and (text := file.read_text())]
        return len(found) == count and found

    return eventually(written)


@pytest.mark.parametrize("sandbox", ["bubblewrap", "process"])
@pytest.mark.full("process")
def test_agents_and_gradings_have_a_gpu_each_and_agents_leave_the_last(box, tmp_path, sandbox):
    require(sandbox)
    task, brand = gpu_task(tmp_path), looking_brand(tmp_path)
    flags = ("--sandbox", sandbox, "--agents", f"{brand}:2", "--run-dir", "run")
    env = {"CUDA_VISIBLE_DEVICES": "1,GPU-7a,3"}
    with machine(*box, patch=OLDER_KERNEL), runs.started("run", task, *flags, cwd=tmp_path, env=env) as server:
        held = gpus_of_agents(server, 2)
        coral("regrade", "run", cwd=tmp_path)
        with server.store() as store:
            graded_on = store.attempts.get(store.tasks.first().seed).score
        assert sorted([*held, graded_on]) == [2, 3, 7]
        refused = coral("agents", "run", "add", f"{brand}:1", cwd=tmp_path, check=False)
    assert "has GPUs for 2 agents besides grading, and that would make 3" in refused.stderr


@pytest.mark.full
def test_a_grading_gets_as_many_gpus_as_it_asks_for_and_its_grader_none(box, tmp_path):
    require("bubblewrap")
    grade = "import glob\ndef grade(s):\n    assert not glob.glob('/dev/nvidia*')\n    return s.call('solution:run')\n"
    with machine(*box):
        task = gpu_task(tmp_path, 2, grade=grade)
        assert coral_json("validate", task, "--sandbox=bubblewrap", "--runs=2", cwd=tmp_path)["scores"][0] == 25


@pytest.mark.parametrize(
    ("count", "visible", "words"),
    [
        (1, "0,1", "needs 3 GPUs: 1 for each of 2 agents, and 1 kept for grading"),
        (2, "3,9,1", "needs 2 GPUs (limits.gpus). This machine has 4 GPUs, and CUDA_VISIBLE_DEVICES='3,9,1' leaves 1"),
    ],
)
def test_a_run_that_cannot_fit_is_refused_with_the_numbers(box, tmp_path, count, visible, words):
    flags = ("--sandbox=process", "--agents=tuner:2", "--run-dir=run")
    with machine(*box):
        env = {"CUDA_VISIBLE_DEVICES": visible}
        done = coral("run", gpu_task(tmp_path, count), *flags, cwd=tmp_path, env=env, check=False)
    assert (done.returncode, words in done.stderr, (tmp_path / "run").exists()) == (1, True, False), done.stderr


@pytest.mark.full
def test_a_run_resumes_on_fewer_gpus_and_keeps_one_for_grading(box, tmp_path):
    flags = ("--sandbox=process", "--agents=tuner:1", "--run-dir=run")
    with machine(*box):
        with runs.started("run", gpu_task(tmp_path), *flags, cwd=tmp_path) as server:
            server.wait_for("there is room for 3")
        with runs.started("resume", "run", cwd=tmp_path, env={"CUDA_VISIBLE_DEVICES": "2"}) as server:
            server.wait_for("1 of the 1 will have none")
            coral("regrade", "run", cwd=tmp_path)
            with server.store() as store:
                assert store.attempts.get(store.tasks.first().seed).score == 7
                eventually(lambda: store.agents.all()[0].state in ("working", "finished"))


def test_doctor_starts_cuda_in_a_sandbox_and_reports_its_error(box, tmp_path):
    with machine(*box, "rm /dev/nvidia-uvm"):
        found = coral_json("doctor", cwd=tmp_path, env={"DOCKER_HOST": f"unix://{tmp_path}/none"})
    (finding,) = [each for each in found["findings"] if each["name"] == "gpus"]
    assert (finding["ok"], "with error 999" in finding["fix"]) == (False, True)


@pytest.mark.full
def test_an_engine_that_cannot_give_out_gpus_stops_the_start_with_the_fix(box, tmp_path):
    require("docker")
    with machine(*box):
        done = coral("serve", gpu_task(tmp_path), "--sandbox=docker", cwd=tmp_path, check=False)
    assert "Install the NVIDIA Container Toolkit" in done.stderr


@pytest.mark.anyio
async def test_gradings_wait_their_turn_and_two_runs_take_different_gpus(tmp_path, monkeypatch):
    monkeypatch.setenv("CORAL_MCP_CACHE", str(tmp_path))
    monkeypatch.setattr(gpus, "installed", lambda: [gpus.Gpu(index, f"/dev/nvidia{index}") for index in "01"])
    recorder = SimpleNamespace(name="recorder", start=lambda spec: nullcontext(spec.resources.gpu_ids))
    grading, agent = (
        SandboxSpec(Environment("", ""), "", Resources(1, 1, 1, gpus=1), for_agent=each) for each in (0, 1)
    )
    pool, started = GpuPool(recorder), []
    await pool.reserve_for_grading(1)
    async with pool.start(grading) as ours, GpuPool(recorder).start(grading) as theirs:
        assert ours != theirs

    async def start_agent(stack):
        started.append(await stack.enter_async_context(pool.start(agent)))

    async with AsyncExitStack() as agents:
        async with pool.start(grading) as first, anyio.create_task_group() as tasks, pool.start(grading) as second:
            tasks.start_soon(start_agent, agents)
            await anyio.wait_all_tasks_blocked()
            assert (first != second, started) == (True, [])
        assert started == [second]
        with pytest.raises(SandboxError, match="Agents have 1, and grading keeps 1"):
            await start_agent(agents)


def test_the_seed_and_a_restarted_candidate_share_the_only_gpu(box, tmp_path):
    grade = """
def grade(submission):
    first = submission.baseline.call("solution:run")
    submission.restart()
    submission.baseline.restart()
    return int(f"{first}{submission.call('solution:run')}{submission.baseline.call('solution:run')}")
"""
    task, env = gpu_task(tmp_path, grade=grade), {"CUDA_VISIBLE_DEVICES": "2"}
    with machine(*box):
        assert coral_json("validate", task, "--sandbox=process", "--runs=1", cwd=tmp_path, env=env)["scores"] == [777]
