"""How the command grader reads what programs print. `test_command.py` covers the same through a run."""

import json
import random
import runpy
from contextlib import nullcontext, suppress
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from coral_mcp import locations
from coral_mcp.grader import Completed, GraderError, Invalid
from coral_mcp.task.graders import CommandOptions

GRADE = runpy.run_path(str(locations.bundled("evaluators") / "command" / "grade.py"))["grade"]
TOOLS = {file.stem: file.read_text() for file in (Path(__file__).parents[1] / "fixtures/tool_output").glob("*.txt")}
TRAINING = (
    "Vocab size: 8,192\n"
    + "".join(f"\rstep 0000{step} (9.5%) | loss: 3.{step} | dt: 310ms | epoch: 1    " for step in (1, 2))
    + "\n---\nval_bpb:          0.997900\ntraining_seconds: 300.1\npeak_vram_mb:     45060.2\ndepth:            8\n"
)


def grade(output, phase="search", measure=None, **options):
    """`output` is standard output, or a pair of both streams."""
    out, err = (output, "") if isinstance(output, str) else output
    options = CommandOptions(**{"command": "x"} | options).model_dump()
    options |= {} if measure is None else {"measure": json.loads(json.dumps(measure))}
    ran = Completed(0, out.encode(), err.encode(), 1)
    return GRADE(SimpleNamespace(options=options, phase=phase, public=nullcontext, run=lambda argv: ran))


def after(seed, attempt, **options):
    """The score of an attempt in a run with this seed, or None if it is invalid."""
    measure = grade(seed, **options).private["measure"]
    try:
        return grade(attempt, measure=measure, **options).value
    except Invalid:
        return None


@pytest.mark.parametrize(
    ("output", "score"),
    [
        ("step 1\nloss: -2.5e-3\n", -0.0025),
        ("took 12ms", 12),
        ("cycles: 1,234,567.", 1234567),
        ("cycles: 1,234", 1234),
        ("0.9 by f1 and top-5", 0.9),
        ("3\n2\n1.5", 1.5),
        ("0 0.9\n1 0.7\n2 0.5\n", 0.5),
        ("Train Epoch: 1 [640/60000 (1%)]\tLoss: 1.4\nTrain Epoch: 1 [1280/60000 (2%)]\tLoss: 1.1", 1.1),
        ("Sum of radii (n=26): 2.63", 2.63),
        ("mAP@0.5: 0.61", 0.61),
        ("1m12.5s", 72.5),
        ("1:12.5", 72.5),
        ("took 1 h 2 min 3 s", 3723),
        ("elapsed 1 day, 0:00:01.5", 86401.5),
        ("Fehler: 0,95", 0.95),
        ("Kosten: 1.234,5", 1234.5),
        ("params 9\nepoch 1 loss 0.9\nepoch 2 loss 0.5\n", 0.5),
        ("Epoch 1/2 - loss: 0.9\rEpoch 2/2 - loss: 0.5", 0.5),
        ("[1/2] loss=0.9\n[2/2] loss=0.5\nDone.", 0.5),
        ("epoch 1 loss nan\nepoch 2 loss 0.5", 0.5),
        ("Loaded 5000 rows\naccuracy: 93.5%", 93.5),
        ("Running time: 3.5 s", 3.5),
        ("Running cost: 35", 35),
        ("Loading took 12 ms", 12),
        ("accuracy: 0.93 ± 0.01", 0.93),
        ("passed 45/50", 45),
        ("loss: tensor(0.25)\ndevice: None", 0.25),
        ("2026-01-02 10:11:12,345 INFO score=7\nSaved to /tmp/run/3/model.pt with torch 2.9.1", 7),
        (("loss 0.5", "a.py:12: UserWarning: removed in 3.13\n  f(1)\n100%|##| 10/10 [00:01<00:00, 9.1it/s]"), 0.5),
        (("loss 0.5", "epoch 1 loss 0.9\nepoch 2 loss 0.6"), 0.5),
        ("1000 loops, best of 5: 950 usec per loop", 950),
        (("", "\nreal\t1m12.500s\nuser\t0m0.100s\nsys\t0m0.200s\n"), 72.5),
        (("", "\nreal\t0m1,250s\nuser\t0m0,100s\nsys\t0m0,200s\n"), 1.25),
        (("", "real 72.50\nuser 0.10\nsys 0.20\n"), 72.5),
        (("", TOOLS["gnu_time"]), 72.5),
        (("", TOOLS["gnu_time_verbose"]), 3723),
        (TOOLS["hyperfine"], 12.3),
        (TOOLS["hyperfine_one_run"], 12.2),
        (TOOLS["go"], 66.38),
        (TOOLS["pytest_benchmark"], 12.3167),
        ((TOOLS["criterion"], "    Finished `bench` profile [optimized] target(s) in 1m 02s\n"), 1.0042),
        (("", "real\t1m 12.50s\nuser\t0m 0.00s\nsys\t0m 0.00s\n"), 72.5),
        (("", "        1.25 real         0.10 user         0.01 sys\n"), 1.25),
        (("", "python a.py  70.95s user 0.02s system 99% cpu 1:12.50 total\n"), 72.5),
        ("Benchmark      Time        CPU   Iterations\n---\nBM_Sort/1024    950 ns    948 ns    736842\n", 950),
        ("sort x 4,161,532 ops/sec ±0.99% (59 runs sampled)", 4161532),
        ("Epoch 1/2\n32/32 - 1s - 25ms/step - loss: 0.69\nEpoch 2/2\n32/32 - 0s - 980us/step - loss: 0.59", 0.59),
        ("[0]\tvalidation_0-rmse:0.9\n[1]\tvalidation_0-rmse:0.8", 0.8),
        ("[1] 0.9312", 0.9312),
        (("elapsed: 12.5ms", "    Finished `release` profile [optimized] target(s) in 0.52s\n"), 12.5),
        (("score: 5", "Installed 12 packages in 35ms\n"), 5),
        ("profit: -$12.50", -12.5),
        ("took 0 days 00:01:12.500000", 72.5),
        ("准确率0.93", 0.93),
        ("running 1 test\ntest sum ... bench:       1,234.50 ns/iter (+/- 56.10)\n", 1234.5),
    ],
)
def test_output_with_one_quantity_gives_the_number_that_a_person_would_read(output, score):
    assert (grade(output).value, after(output, output)) == (score, score)


@pytest.mark.parametrize(
    ("output", "options", "scores"),
    [
        (TRAINING, {}, [3.2, 310, 0.9979, 300.1, 45060.2, 8]),
        ("accuracy: 0.93\nDone in 3.2s", {}, [0.93, 3.2]),
        ("epoch 1 loss 0.9 acc 0.1\nepoch 2 loss 0.5 acc 0.7", {}, [0.5, 0.7]),
        ("loss: 0.5\nval loss: 0.7\nit's size: 3", {}, [0.5, 0.7, 3]),
        ("sort: 5 ms\nsort: 3 MB", {}, [5, 3]),
        ("5 passed, 2 failed in 0.31s", {}, [5, 2, 0.31]),
        ("Running time: 35 s\ncycles per step: 9\nchecksum 7", {}, [35, 9, 7]),
        ("[1 ms 2 ms]", {}, [1, 2]),
        ("0 0.9\n1 0.7\n2 0.5\n[1 0] [7 8]", {}, [0.5, 1, 0, 7, 8]),
        ("a | ...\b\b\b 1.5 s\nb | ...\b\b\b 2.5 s", {}, [1.5, 2.5]),
        ("Top 1: 76.2\nTop 5: 93.1\npass@1: 0.3\npass@10: 0.6", {}, [76.2, 93.1, 0.3, 0.6]),
        ("time (n=10): 1.5\ntime (n=100): 2.5", {}, [1.5, 2.5]),
        ("10 a.txt\n20 b.txt", {}, [10, 20]),
        ("BenchmarkA/n-10 \t 9\t 1.5 ns/op\nBenchmarkA/n-100 \t 9\t 2.5 ns/op", {}, [1.5, 2.5]),
        ("0.5 0.7", {}, [0.5, 0.7]),
        ('{"loss": 0.5, "n": 3}', {}, [0.5, 3]),
        ("score: 5\ntook 3s\ntook 4s", {}, [5, 4]),
        (("checksum 77", "\nreal\t0m1.500s\nuser\t0m0.100s\nsys\t0m0.200s\n"), {}, [77, 1.5]),
        (("loss: 0.9", "loss: 0.3"), {}, [0.9, 0.3]),
        (("loss: 0.9", "loss: 0.3"), {"pattern": r"loss: (\S+)"}, [0.9, 0.3]),
        (TOOLS["hyperfine_two"], {}, [1.4, 21.9]),
        (TOOLS["go_two"], {}, [39.84, 0.3299]),
        (TOOLS["pytest_benchmark_two"], {}, [11.891, 2455.0448]),
        (
            TOOLS["criterion"] + "sort/a_rather_long_name/64\n" + " " * 24 + "time:   [1 ms 2 ms 3 ms]\n",
            {},
            [1.0042, 2],
        ),
    ],
)
def test_several_quantities_are_refused_and_each_offered_line_selects_its_own(output, options, scores):
    with pytest.raises(GraderError) as refusal:
        grade(output, **options)
    offers = [yaml.safe_load(block) for block in str(refusal.value).split("\n\n")[1:]]
    assert [grade(output, **options | offer).value for offer in offers] == scores
    assert [after(output, output, **options | offer) for offer in offers] == scores


@pytest.mark.parametrize(
    ("seed", "attempt", "pattern", "score"),
    [
        ("950 usec per loop", "1.2 msec per loop", None, 1200),
        ("9 loops, best of 5: 950 usec per loop", "1 loop, best of 5: 1.1 sec per loop", None, 1_100_000),
        ("950 usec per loop", "1.2 msec per loop", r"([\d.]+) usec per loop", 1200),
        ("time: 950 us", "time: 1.1 ms", r"time: ([\d.]+)", 1100),
        ("time: 50.5s", "time: 1m12.5s", r"time: ([\d.]+)", 72.5),
        ("time: 50.5s", "time: 1m12.5s", r"time: ([\d.]+)s", 72.5),
        ("time: 50.5s", "time: 1m12.5s", r"([\d.]+)s", 72.5),
        ("time: 50 s", "time: 2m", None, 120),
        ("A.b  avgt  25  950.0 ± 2.3  ns/op", "A.b  avgt  25  1.2 ± 0.1  us/op", r"avgt +\d+ +(\S+)", 1200),
        ("time: 950 +/- 3 us", "time: 1.2 +/- 0.1 ms", None, 1200),
        ("time: 950 [us]", "time: 1.2 (ms)", None, 1200),
        ("time: 950      us", "time: 1.2      ms", None, 1200),
        ("| sort | 950 | us |", "| sort | 1.2 | ms |", None, 1200),
        ("took 950 ms: ok", "took 1.2 s: ok", None, 1200),
        ("time_us: 950", "time_ms: 1.2", r"time_\w+: (\S+)", 1200),
        ("耗时950毫秒", "耗时1.2秒", None, 1200),
        ("size: 900Mi", "size: 1.5Gi", None, 1536),
        ("999.5 msec task-clock", "1,234.5 msec task-clock", r"^([\d.]+).*task-clock", 1234.5),
        ("loss 10.5", "loss 10.4\nloss  nan", r"loss ([\d.]+)", None),
        ("loss 10.5", "loss 10.4\nloss  9.5", r"loss ([\d.]+)", 9.5),
        ("time (ms): 12", "time (s): 0.5", None, 500),
        ("size: 900 KiB", "size: 1.5 MiB", None, 1536),
        ("size: 900 kB", "size: 1000 bytes", None, 1),
        ("speed: 900 MB/s", "speed: 1.2 GB/s", None, 1200),
        ("speed: 900 Kops/s", "speed: 1.2M ops per second", None, 1200),
        ("speed: 2 req/s", "speed: 60 requests/min", None, 1),
        ("params: 900k", "params: 1.2M", None, 1200),
        ("time: 5 ms", "time: 3 MB", None, None),
        ("time: 5 ms", "time: 3", None, None),
        ("time: 5 ms", "time: 3", r"time: ([\d.]+)", None),
        ("time: 5", "time: 3 s", None, None),
        ("accuracy: 0.9", "accuracy: 91%", None, None),
        ("loss: 0.5", "loss: 0.4\ndepth: 8", None, 0.4),
        ("loss: 0.5", "loss: 0.4, depth: 8", None, 0.4),
        ("loss: 0.5", ("loss: 0.4", "took 3 s"), None, 0.4),
        ("loss: 0.5", "depth: 8", None, None),
        ("best word cat has fitness 5", "best word dog has fitness 7", None, 7),
        ("loss (lr=0.1): 0.5", "loss (lr=0.2): 0.4", None, 0.4),
        ("test accuracy: 0.5", "train accuracy: 1.0", None, None),
        ("0.5", "0.4\ndepth: 8", None, 0.4),
        ("12 ms", "11 ms\n8", None, 11),
        (("", "time: 5 s"), ("time: 1 s", "time: 4 s"), r"time: (\S+)", 4),
        ("query 5 ms\ntotal 3 s", "query 4 ms\ntotal 3 s", r"(\d+) ms", 4),
        ("loss: 0.5", "loss: 2.5e-3", r"loss: ([0-9.]+)", 0.0025),
        ("loss: 0.5", "loss: 0.9\nloss: -0.5", r"loss: ([0-9.]+)", -0.5),
        ("loss: 0.5", "loss: 1,234.5", r"loss: ([0-9.]+)", 1234.5),
        ("loss: 0,950", "loss: 1,020", r"loss: ([0-9.]+)", 1.02),
        ("loss: 1,020", "loss: 0,950", None, None),
        ("12,5", "13,7", r"^(\d+),", 13),
        ("12,5", "13,7", r",(\d+)$", 7),
        ("9 cycles", "1 234 567 cycles", r"([\d ]+) cycles", 1234567),
        (("loss 0.5", "all done"), ("loss 0.4", "all done"), r"(\S+)$", 0.4),
        ("top5", "top7", r"top(\d+)", 7),
        ("acc=.5 n=7", "acc=.5 n=7\nacc=.75 n=8", r"acc=(\S+)", 0.75),
        ("acc=.5", "n=8", r"acc=(\S+)", None),
        ("loss 1", "more information", None, None),
        ("loss: 0.5", "loss: 0.4\ndevice: None", r"([\d.]+)$", 0.4),
        ("loss: 0.5", "loss: 0.4\ngrad: nan", r"loss: ([\d.]+)", 0.4),
        ("loss: 0.5", "loss: 0.4\nall done, final loss: nan", r"loss: ([\d.]+)", None),
        ("loss: 0.5", ("loss: 0.4", "loss: nan"), r"loss: ([\d.]+)", None),
        ("time: 5 ms", "time: 4 ms\ntime: None", r"time: (\d+) ms", None),
        (TOOLS["pytest_benchmark"], TOOLS["pytest_benchmark"].replace("in us", "in ms"), None, 12316.7),
        (TOOLS["pytest_benchmark"], TOOLS["pytest_benchmark"].replace("in us", "in ms"), r"test_sum +(\S+)", 10656),
        (TOOLS["go"], TOOLS["go"].replace("Sum-2", "Sum-8"), None, 66.38),
    ],
)
def test_an_attempt_is_scored_in_the_seeds_quantity_and_unit_or_not_at_all(seed, attempt, pattern, score):
    assert after(seed, attempt, pattern=pattern) == score


@pytest.mark.parametrize("pattern", [None, r"loss: ([0-9.]+)", r"loss: (\d\.\d)$", r"loss: (\S+)", r"loss: \d+\.\d+"])
@pytest.mark.parametrize(
    "word", ["nan", "NaN", "-nan(ind)", "inf", "-inf", "+Inf", "None", "null", "N/A", "tensor(nan)"]
)
def test_a_later_value_that_is_not_a_number_makes_the_attempt_invalid(pattern, word):
    assert after("loss: 1.0", f"epoch 1 loss: 0.9\nepoch 2 loss: {word}\nDone.", pattern=pattern) is None


@pytest.mark.parametrize(
    ("seed", "attempt", "key", "score"),
    [
        ('{"test": {"f1": 0}}', 'Results:\n{\n "test": {"f1": 1}\n}', "test.f1", 1),
        ('{"a": 0}', '{"a": 1}\n{"a": 2}\n{"b": 3}\n7\ndone', "a", 2),
        ('{"r": [{"mean": 1}]}', '{"r": [{"mean": 2}]}', "r.0.mean", 2),
        ('{"t": "950 us"}', '{"t": "1.2 ms"}', "t", 1200),
        ('{"t": 950, "unit": "us"}', '{"t": 1.2, "unit": "ms"}', "t", 1200),
        ('{"t": "950 us"}', '{"t": 1.2}', "t", None),
        ('{"a": {"b": 0}}', '{"a": {"b": 1}}\n{"a": null}', "a.b", None),
        *(('{"a": 0}', f'{{"a": 1}}\n{{"a": {word}}}', "a", None) for word in ("true", "null", "NaN", "nan", "-inf")),
        ('{"a": 0}', ('{"a": null}', '{"a": 1}'), "a", None),
    ],
)
def test_a_key_is_read_from_the_last_json_that_has_it(seed, attempt, key, score):
    assert after(seed, attempt, key=key) == score


@pytest.mark.parametrize("options", [{"pattern": r"Loss = (\S+)"}, {"key": "loss"}, {"stream": "stderr"}])
def test_a_seed_that_prints_results_but_not_the_named_one_is_refused_with_a_line_that_works(options):
    with pytest.raises(GraderError) as refusal:
        grade("loss: 0.5", **options)
    offer = yaml.safe_load(str(refusal.value).split("\n\n")[1])
    assert grade("loss: 0.5", **{"stream": options.get("stream")} | offer).value == 0.5
    for placeholder in ("", "Not written yet", "Loaded 500 rows\nTODO"):
        with pytest.raises(Invalid):
            grade(placeholder, **options)
    with pytest.raises(Invalid):
        grade("loss: 0.5", measure={}, **options)


def test_metrics_keep_the_seeds_units():
    options = {"metrics": {"memory": r"memory: ([\d.]+)", "spare": r"spare: (\S+)"}}
    measure = grade("score: 1\nmemory: 900 MB\nspare: nan", **options).private["measure"]
    assert grade("score: 2\nmemory: 1.5 GB", measure=measure, **options).metrics == {"memory": 1500}
    for wrong in ("memory: 3 s", "memory: 5 MB\nmemory: nan"):
        with pytest.raises(Invalid, match="the metric 'memory'"):
            grade(f"score: 2\n{wrong}", measure=measure, **options)


def test_a_held_out_command_may_print_another_label_and_is_converted_to_the_seeds_unit():
    measure = grade("search time: 5 ms").private["measure"]
    assert grade("test time: 1 s", "final", measure, command="y").value == 1000
    assert grade("test size: 2 kB", "final", measure, command="y", pattern=r"size: (\d+)").value == 2000
    with pytest.raises(Invalid, match="several quantities"):
        grade("test time: 1 s\nrows: 3", "final", measure, command="y")


def test_the_decimal_option_settles_a_number_that_fits_both_marks():
    assert after("loss: 1,020", "loss: 0,950", decimal=",") == 0.95
    assert grade("loss: 1,020", decimal=",").value == 1.02


@pytest.mark.parametrize("options", [{}, {"pattern": r"a: ([\d.]+)"}, {"pattern": r"(\S*)$"}, {"key": "a"}])
def test_any_output_gives_a_score_or_a_refusal(options):
    pieces = [*"01.,:-/%()[]}msh\u0663\u00b2", "234", "1e999", "ms", "MB", "nan", "None", "epoch", "and", "\u0130nf"]
    pieces += ["a: ", '{"a": ', " ", " ", "\n", "\b", " per ", " day, "]
    draw, measure = random.Random(0), grade('{"a": 1}\na: 1' if options else "a: 1", **options).private["measure"]
    for _ in range(400):
        output = "".join(draw.choices(pieces, k=draw.randint(1, 14)))
        for known in (None, measure):
            with suppress(Invalid, GraderError):
                assert isinstance(grade(output, measure=known, **options).value, float)
