import subprocess

import pytest

from coral_mcp import CoralError, Run, load_task
from tests.support.foreign import CORAL_YAML, coral_task, openevolve_task, packaged_coral_task, shinka_task
from tests.support.runs import write_task


def kept(task, run):
    """The names of the files in a new run's seed, and in its grader's folder."""
    with Run.create(task, run_dir=run):
        seed = subprocess.check_output(["git", "-C", run / "snapshots.git", "ls-tree", "-r", "--name-only", "a0"])
    (folder,) = run.glob("tasks/*/grader")
    return set(seed.decode().split()), {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def test_corals_keys_are_translated_and_the_rest_are_named(tmp_path):
    more = "  direction: minimize\n  parallel: {max_workers: 3}\n  odd: 1\nagents: {count: 2}\nsharing: {notes: no}\n"
    source = load_task(coral_task(tmp_path, {"task.yaml": CORAL_YAML + more}))
    spec = source.spec
    assert (spec.direction, spec.grader.workers, spec.limits.pending, spec.sharing.notes) == ("minimize", 3, 1, False)
    assert "Think big." in spec.description
    assert "shares a sandbox" in source.notes[0]
    assert source.notes[1].endswith("no effect here: grader.odd, agents.*.")


def test_yaml_is_read_as_leniently_as_its_own_tools_read_it(tmp_path):
    more = "  args: {n: 2, n: 3, quick: yes, word: 'no', rate: 1e-3, day: 2020-01-01, none: }\n  timeout: 0\n"
    grader = load_task(coral_task(tmp_path, {"task.yaml": (CORAL_YAML + more).encode("utf-16")})).spec.grader
    assert grader.options == {"n": 3, "quick": True, "word": "no", "rate": 0.001, "day": "2020-01-01", "none": None}
    assert grader.timeout == 7 * 86400


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("  direction: up\n", "direction"),
        ("  private: [gone]\n", "gone"),
        ("x: [\n", "task.yaml:6"),
        ("sharing: 3", "sharing"),
    ],
)
def test_a_mistake_is_named(tmp_path, more, words):
    with pytest.raises(CoralError, match=words):
        load_task(coral_task(tmp_path, {"task.yaml": CORAL_YAML + more}))


def test_declared_packages_are_taken_but_never_the_one_named_coral(tmp_path):
    files = {
        "grader/pyproject.toml": '[project]\ndependencies = ["Coral[all]>=0.1", "numpy<2"]\n',
        "seed/pyproject.toml": '[project]\ndependencies = ["coral @ file:///coral", "scipy"]\n',
    }
    task = packaged_coral_task(tmp_path, files)
    with (task / "task.yaml").open("a") as file:
        file.write("workspace:\n  setup: [uv sync, pip install CORAL rich, make data]\n")
    source = load_task(task, ["NumPy"])
    assert sorted(source.spec.requirements) == ["NumPy", "rich", "scipy"]
    assert "not run: make data." in source.notes[-1]


@pytest.mark.parametrize("extra", ["coral", " Coral ==1", "--index-url=x", "./coral"])
def test_with_refuses_coral_and_whatever_names_no_package(tmp_path, extra):
    with pytest.raises(CoralError, match=r"never installed|is not a package"):
        load_task(write_task(tmp_path), [extra])


def test_corals_hidden_files_stay_out_of_a_seed_that_surrounds_them(tmp_path):
    task = coral_task(tmp_path / "task", {"task.yaml": CORAL_YAML + "  private: [labels]\n", "labels": "1"})
    (task / "seed").rename(task / "code")
    seed, hidden = kept(task, tmp_path / "run")
    assert seed == {"code/program.py"}
    assert hidden == {"private/labels", "private/eval/grader.py", "private/eval/answer"}


@pytest.mark.parametrize(("make", "program"), [(openevolve_task, "initial_program.py"), (shinka_task, "initial.py")])
def test_the_seed_is_the_program_alone_and_keys_and_earlier_runs_reach_no_sandbox(tmp_path, make, program):
    task = make(tmp_path, {"data/answers": "1", ".env": "KEY=1", "best_program.py": ""})
    kept(task, task / "first")
    seed, hidden = kept(task, task / "second")
    assert seed == {program}
    assert hidden - {"evaluator.py", "evaluate.py"} == {program, "data/answers"}


def test_an_openevolve_configuration_can_be_chosen(tmp_path):
    files = {f"config_phase_{n}.yaml": f"prompt: {{system_message: Phase {n}}}\nmax_iterations: 5" for n in (1, 2)}
    task = openevolve_task(tmp_path, files | {"requirements.txt": "# None\nnumpy  # fast\n-e ..\n"})
    assert load_task(task).spec.description.startswith("Phase 1")
    source = load_task(task / "config_phase_2.yaml")
    assert source.spec.description.startswith("Phase 2")
    assert source.spec.requirements == ("numpy",)
    assert "max_iterations" in source.notes[1]


def test_a_task_can_be_named_by_a_configuration_that_only_its_own_system_accepts(tmp_path):
    task = openevolve_task(tmp_path, {"config.yaml": "prompt: {system_message: Old, system_message: New}"})
    assert load_task(task / "config.yaml").spec.description.startswith("New")


def test_shinkas_launch_script_is_read_and_not_run(tmp_path):
    script = "raise SystemExit\ntask_sys_msg = 'Be {quick}.'\nJob(time='00:03:30')\n"
    spec = load_task(shinka_task(tmp_path, {"run_evo.py": script})).spec
    assert spec.description.startswith("Be {quick}.")
    assert spec.grader.timeout == 210


def test_a_ported_task_wins_over_the_files_it_was_ported_from(tmp_path):
    assert load_task(write_task(openevolve_task(tmp_path))).spec.grader.foreign is None


def test_a_coral_task_may_have_a_long_name_and_a_repository_that_is_yet_to_be_made(tmp_path):
    settings = CORAL_YAML.replace("toy", "long " * 40) + "workspace: {repo_path: ./new/repo}"
    task = coral_task(tmp_path / "task", {"task.yaml": settings})
    (task / "seed").rename(tmp_path / "elsewhere")
    assert "start with no files" in load_task(task).notes[-1]
    assert kept(task, tmp_path / "run")[0] == set()
