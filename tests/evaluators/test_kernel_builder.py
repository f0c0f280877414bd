import importlib
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from coral_mcp.grader import Invalid
from tests.support.in_process import validate
from tests.support.runs import write_files

ROOT = Path(__file__).parents[2]
GRADER = ROOT / "evaluators" / "kernel_builder"
TASK = ROOT / "tasks" / "kernel_builder"
TOP = 2**32 - 1


@pytest.fixture(scope="module")
def kernel():
    """The grader's modules, and those that only the seed has."""
    names = ("machine", "workload", "problem", "kernel_builder")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(TASK / "seed")
        patch.syspath_prepend(GRADER)
        grade = runpy.run_path(str(GRADER / "grade.py"))["grade"]
        modules = {name: importlib.import_module(name) for name in names}
        yield SimpleNamespace(**modules, grade=lambda program: grade(SimpleNamespace(call=lambda *_: program)))
    for name in names:
        del sys.modules[name]


def one(engine, *slot):
    return {engine: [slot]}


def constants(values):
    return [one("load", "const", address, value) for address, value in enumerate(values)]


def scratch_after(kernel, values, *program, memory=range(100, 116)):
    """Scratch words 24 to 31, after `values` are put at 0 and the program has run."""
    result = kernel.machine.Simulator([*constants(values), *program, one("store", "vstore", 1535, 24)]).run(memory)
    return result.memory[:8]


@pytest.mark.parametrize(
    ("op", "a", "b", "expected"),
    [
        *(("+", TOP, 2, 1), ("-", 0, 1, TOP), ("*", 2**31, 3, 2**31), ("//", 7, 2, 3), ("cdiv", 7, 2, 4)),
        *(("cdiv", TOP, 2, 2**31), ("^", 6, 3, 5), ("&", 6, 3, 2), ("|", 6, 3, 7), ("%", 7, 4, 3)),
        *(("<<", 3, 31, 2**31), ("<<", 1, 32, 0), ("<<", 1, TOP, 0), (">>", TOP, 31, 1), (">>", TOP, TOP, 0)),
        *(("<", 1, TOP, 1), ("<", 1, 1, 0), ("==", 5, 5, 1), ("==", 5, 4, 0)),
    ],
)
def test_arithmetic_is_unsigned_and_wraps(kernel, op, a, b, expected):
    assert scratch_after(kernel, [a, b], one("alu", op, 24, 0, 1))[0] == expected
    assert scratch_after(kernel, [a] * 8 + [b] * 8, one("valu", op, 24, 0, 8)) == [expected] * 8


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        (one("valu", "vbroadcast", 24, 5), [5] * 8),
        (one("valu", "multiply_add", 24, 0, 1, 2), [2, 5, 10, 17, 26, 37, 50, 65]),
        (one("load", "load", 24, 3), [103]),
        (one("load", "load_offset", 22, 3, 2), [105]),
        (one("load", "vload", 24, 8), list(range(108, 116))),
        (one("load", "const", 24, -1), [TOP]),
        (one("flow", "select", 24, 0, 4, 5), [5]),
        (one("flow", "select", 24, 2, 4, 5), [4]),
        (one("flow", "vselect", 24, 0, 1, 2), [2, 2, 3, 4, 5, 6, 7, 8]),
        (one("flow", "add_imm", 24, 1, -2), [TOP]),
        ({"load": [("const", 24, 9)], "flow": [("coreid", 24)]}, [0]),
        ({"flow": [("coreid", 24)], "load": [("const", 24, 9)]}, [9]),
        ({"load": [("const", 1, 50)], "alu": [("+", 24, 1, 1)]}, [2]),
        ({"store": [("store", 3, 1)], "load": [("load", 24, 3)]}, [103]),
    ],
)
def test_slots_read_first_and_write_in_the_order_listed(kernel, instruction, expected):
    assert scratch_after(kernel, range(10), instruction)[: len(expected)] == expected


@pytest.mark.parametrize(
    ("program", "cycles"),
    [
        ([{}, {"debug": "anything"}, {"alu": []}, one("flow", "pause"), one("flow", "trace_write", 0)], 3),
        ([one("flow", "halt"), "never reached"], 1),
        ([one("flow", "jump", 2), "skipped", {}, {"alu": []}], 2),
        ([one("flow", "jump", 99)], 1),
        ([one("flow", "cond_jump", 0, 99), {"alu": []}], 2),
        ([*constants([3]), one("flow", "jump_indirect", 0), "skipped", {"alu": []}], 3),
        ([*constants([3]), one("flow", "add_imm", 0, 0, -1), {}, one("flow", "cond_jump_rel", 0, -3)], 7),
    ],
)
def test_cycles_follow_jumps_and_skip_debug_instructions(kernel, program, cycles):
    assert kernel.machine.Simulator(program).run([]).cycles == cycles


@pytest.mark.parametrize(
    ("instruction", "words"),
    [
        (one("alu", "//", 2, 0, 9), "division by zero"),
        (one("valu", "%", 16, 0, 0), "division by zero"),
        (one("alu", "+", -1, 0, 0), "scratch address -1"),
        (one("load", "load_offset", 1535, 0, 1), "scratch address 1536"),
        (one("valu", "vbroadcast", 1529, 0), "scratch address 1529"),
        (one("load", "load", 2, 0), "memory address 2566"),
        (one("store", "vstore", 1, 8), "memory address 2566"),
        (one("flow", "cond_jump_rel", 0, -4), "jumps to -1"),
        ({"flow": [("pause",)] * 2}, "2 flow slots"),
        (one("load", "const", 0, float("nan")), "nan of 'const' is no int"),
        (one("alu", "+", 10**5000, 0, 0), "a huge int"),
        (one("alu", "+", 0, 0), "no operation '+' with 2 operands"),
        (one("decode", "+", 0, 0, 0), "no engine 'decode'"),
        (None, "must be a dict"),
    ],
)
def test_a_fault_names_its_instruction(kernel, instruction, words):
    with pytest.raises(Invalid, match=r"^Instruction 2, in cycle 3: .* The instruction is ") as refusal:
        kernel.grade([*constants([2566, 2559]), instruction])
    assert words in str(refusal.value)


def test_an_endless_loop_over_free_instructions_reaches_the_limit(kernel):
    with pytest.raises(Invalid, match="not halted after 1,000,000 cycles"):
        kernel.grade([{}] * 100_000 + [one("flow", "jump", 0)])


def test_wrong_values_are_refused(kernel):
    with pytest.raises(Invalid, match=r"256 of 256 values wrong.*memory\[2310\]"):
        kernel.grade([])


OPS = st.sampled_from(["+", "cdiv", "<<", "vbroadcast", "vload", "load_offset", "const", "vstore", "vselect", "jump"])
JUNK = st.recursive(st.none() | st.floats() | st.integers() | st.text(max_size=3), st.lists, max_leaves=4)
SLOTS = st.builds(lambda op, rest: [op, *rest], OPS, st.lists(st.integers(-2, 1540) | JUNK, max_size=4)) | JUNK
ENGINES = st.sampled_from(["alu", "valu", "load", "store", "flow", "debug", ""])


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.lists(st.dictionaries(ENGINES, st.lists(SLOTS, max_size=2) | JUNK, max_size=2), max_size=3) | JUNK)
def test_no_value_breaks_the_grader(kernel, program):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel.machine, "MAX_CYCLES", 100)
        patch.setattr(kernel.workload, "ROUNDS", 1)
        with pytest.raises(Invalid):
            kernel.grade(program)


def test_the_hash_is_the_six_published_stages(kernel):
    for start in (0, 1, 2**30 - 1, TOP):
        a = (start + 0x7ED55D16 + (start << 12)) & TOP
        a = a ^ 0xC761C23C ^ (a >> 19)
        a = (a + 0x165667B1 + (a << 5)) & TOP
        a = ((a + 0xD3A2646C) ^ (a << 9)) & TOP
        a = (a + 0xFD7046C5 + (a << 3)) & TOP
        assert kernel.workload.hashed(start) == a ^ 0xB55A4F09 ^ (a >> 16)


@pytest.mark.parametrize("name", ["machine.py", "workload.py"])
def test_the_seed_has_the_graders_simulator(name):
    assert (TASK / "seed" / name).read_bytes() == (GRADER / name).read_bytes()


def test_the_names_of_the_take_home_work_together(kernel):
    problem, builder = kernel.problem, kernel.kernel_builder.KernelBuilder()
    tree = problem.Tree.generate(2)
    batch = problem.Input.generate(tree, 5, 4)
    memory = problem.build_mem_image(tree, batch)
    builder.build_kernel(2, 7, 5, 4)
    machine = problem.Machine(memory, builder.instrs, problem.DebugInfo({}), n_cores=problem.N_CORES)
    machine.run()
    problem.reference_kernel(tree, batch)
    assert [machine.mem] == list(problem.reference_kernel2(memory))
    assert machine.mem == [4, 7, 5, 2, 7, 14, 19, *tree.values, *batch.indices, *batch.values]


def test_the_local_check_fails_on_a_wrong_kernel(tmp_path):
    for file in (TASK / "seed").glob("*.py"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    (tmp_path / "kernel_builder.py").write_text(
        "class KernelBuilder:\n    instrs = []\n    def build_kernel(*_): pass\n"
    )
    done = subprocess.run([sys.executable, "check.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "values wrong" in done.stderr) == (1, True)


def test_the_seed_scores_and_learns_how_full_each_engine_is(kernel):
    builder = kernel.kernel_builder.KernelBuilder()
    builder.build_kernel(10, 2047, 256, 16)
    score = kernel.grade(builder.instrs)
    assert (score.value, score.metrics["valu_full"], score.metrics["alu_full"]) == (135_185, 0, 0.0606)
    assert "store: 3.0% full; its 8,192 slots need at least 4,096 cycles" in score.feedback


def test_the_order_of_engines_reaches_the_grader_and_debug_slots_do_not(tmp_path):
    source = """
        class KernelBuilder:
            def build_kernel(self, *sizes):
                self.instrs = [
                    {"debug": [object()]},
                    {"load": [("const", 0, 1)], "alu": [("+", 0, 0, 0)]},
                    {"alu": [("//", 0, 0, 0)]},
                ]
    """
    solution = write_files(tmp_path, {"kernel_builder.py": source})
    attempt = validate("kernel_builder", "--solution", solution)
    assert attempt["status"] == "invalid"
    assert "Instruction 2, in cycle 2: division by zero" in attempt["feedback"]
