"""Runs the seed and the candidate on the same fresh inputs. If their outputs agree, scores the ratio of their times."""

from __future__ import annotations

import hashlib
import math
import os
import pickle
import random
import runpy
import statistics
import traceback
from dataclasses import dataclass, replace
from typing import Any

from coral_mcp.grader import CandidateError, GraderError, Invalid, Score
from coral_mcp.guest.kit import commands, timed_calls
from coral_mcp.guest.kit.differences import Comparison, Difference

FEWEST_INPUTS, MOST_INPUTS = 10, 60
TARGET_SECONDS = 1.5
"""The seed's time in an ordinary grading."""
TARGET_PRECISION = 0.05
"""A grading takes longer than that while its interval is wider than this, on either side."""
RECORD_INPUTS = 240
"""A wrong answer on one input in twenty passes this many once in 200,000 times."""
QUICKEST_SECONDS = 0.002
"""Below this, an input's time is mostly the round trip to the sandbox."""
PUBLIC_SEEDS, HIDDEN_SEEDS = range(60), range(1000, 2**31)
OTHER_PROCESSES = 6
"""Two processes can have the same hash order by chance, so the seed is tried in more."""
MOST_PRINTED = 8_000_000
"""Bytes, after which a command gets a new sandbox, since `limits.output` counts all that one prints."""
MOST_REPEATS = 200
"""After this many inputs in a row that it has given before, `make` has run out."""

chance = random.SystemRandom()


@dataclass(frozen=True)
class Result:
    """What one side did with one input."""

    fingerprint: str
    seconds: float
    own_seconds: float
    """Without the round trip. It is only believed of the seed."""
    output: tuple[str, Any] | None = None
    """A verb, such as `returns`, and its object. A function's is only fetched when it is needed."""
    errors: str = ""


class Program:
    """The code that is timed, on one side."""

    def __init__(self, side, options):
        self.side, self.options = side, options
        self.is_saved = not options["build"]

    def save_build(self):
        if not self.is_saved:
            self.side.checkpoint()
            self.is_saved = True

    def restart(self):
        self.save_build()
        self.side.restart()
        self.start()


class Function(Program):
    input_types = (list, tuple)
    input_advice = "a list of the function's arguments, such as [text]"

    def start(self):
        self.side.call(f"{timed_calls.__name__}:load", self.options["function"])

    def run(self, arguments):
        pickled = pickle.dumps(arguments, timed_calls.PICKLE_PROTOCOL)
        (fingerprint, own_seconds), seconds = self.side.timed_call(f"{timed_calls.__name__}:call", pickled)
        return Result(str(fingerprint), seconds, own_seconds)

    def with_output(self, result):
        """Unless the fingerprint shows that the output was ready when the call ended, fetching it counts as time."""
        (data, errors), seconds = self.side.timed_call(f"{timed_calls.__name__}:last_output")
        late = 0 if timed_calls.fingerprint_of_data(data) == result.fingerprint else seconds
        return replace(result, seconds=result.seconds + late, output=timed_calls.from_data(data), errors=str(errors))


class Command(Program):
    input_types = (str, bytes)
    input_advice = "the command's standard input, as text or bytes"

    def start(self):
        self.printed = 0
        self.round_trip = min(self.side.run(commands.argv(":")).seconds for _ in range(3))

    def run(self, stdin):
        if self.printed > MOST_PRINTED:
            self.restart()
        ran = self.side.run(commands.argv(self.options["command"]), stdin=stdin)
        self.printed += len(ran.stdout_bytes) + len(ran.stderr_bytes)
        verb = f"exits with code {ran.exit_code} and prints" if ran.exit_code else "prints"
        output = verb, ran.stdout_bytes.decode(errors="surrogateescape")
        errors = commands.printed(ran, 1000) if ran.exit_code else ""
        return Result(timed_calls.fingerprint(output), ran.seconds, ran.seconds - self.round_trip, output, errors)

    def with_output(self, result):
        return result


class Inputs:
    """The task's `make`, which is never allowed to give the same input twice."""

    def __init__(self, file, program):
        self.file, self.program, self.seen = file, program, set()
        try:
            self.make = runpy.run_path(file).get("make")
        except Exception as error:
            raise GraderError(f"{file} cannot be imported. Correct it.") from error
        if not callable(self.make):
            refuse(f"{file} has no function make. Add 'def make(seed):', which returns {program.input_advice}.")

    def of(self, seed):
        random.seed(seed)
        try:
            made = self.make(seed)
            digest = hashlib.sha256(pickle.dumps(made)).digest()
        except Exception:  # noqa: BLE001 - whatever it raises is the task's fault.
            refuse(f"make({seed}) in {self.file} gave no input that can be passed on:\n{traceback.format_exc()}")
        if not isinstance(made, self.program.input_types):
            refuse(f"make in {self.file} returned a {type(made).__name__}. Return {self.program.input_advice}.")
        self.seen.add(digest)
        return made

    def fresh(self):
        known = len(self.seen)
        for _ in range(MOST_REPEATS):
            made = self.of(seed := chance.choice(HIDDEN_SEEDS))
            if len(self.seen) > known:
                return seed, made
        what = "ignores its seed" if known == 1 else f"gives only about {known} different inputs"
        return refuse(
            f"make in {self.file} {what}, so a candidate could look the answers up. "
            "Build each input from random.Random(seed), so that there are millions."
        )


@dataclass(frozen=True)
class Pair:
    seed: Result
    candidate: Result
    difference: Difference | None = None


class Grading:
    def __init__(self, submission):
        self.submission, options = submission, submission.options
        program = Function if options["function"] else Command
        self.seed, self.candidate = program(submission.baseline, options), program(submission, options)
        self.inputs = Inputs(options["inputs"], program)
        self.comparison = Comparison(options["compare"], options["tolerance"])
        self.is_thorough = submission.confirming or submission.phase == "final"
        self.checks_task = submission.is_seed and submission.confirming

    def warm_up(self):
        """Build, import and run one public example. None of it is timed, and the agent may read all its errors."""
        example = self.inputs.of(PUBLIC_SEEDS[0])
        self.start_seed()
        commands.build(self.submission)
        if self.is_thorough:
            self.candidate.save_build()
        with self.submission.public():
            self.candidate.start()
            pair = self.run_pair(PUBLIC_SEEDS[0], example)
        if pair.difference:
            raise Invalid(f"Your output differs from the seed's.\n{describe(example, pair, show_candidate=True)}")

    def start_seed(self):
        options = self.submission.options
        if options["build"] and (built := self.seed.side.run(commands.argv(options["build"]))).exit_code:
            refuse(f"The seed's build exited with code {built.exit_code}. Correct it.\n{commands.printed(built)}")
        try:
            self.seed.start()
        except GraderError as error:
            advice = "Correct 'function', or add what the module needs to 'requirements' or 'build'."
            refuse(f"{options['function'] or 'The command'} cannot be loaded from the seed. {advice}\n{error}")

    def measure(self):
        """Every input is both timed and checked, so there is no input on which a wrong answer is safe."""
        pairs = []
        while not enough(pairs, self.submission.timeout):
            pairs.append(self.run_hidden())
        if self.checks_task:
            self.check_speed(pairs)
        # Code can count its calls, so no sandbox gets more inputs than in an ordinary grading.
        ordinary = len(pairs)
        while self.is_thorough and len(pairs) < RECORD_INPUTS:
            self.candidate.restart()
            self.candidate.run(self.inputs.of(PUBLIC_SEEDS[0]))
            pairs += [self.run_hidden() for _ in range(min(ordinary, RECORD_INPUTS - len(pairs)))]
        return pairs

    def run_hidden(self):
        seed, given = self.inputs.fresh()
        pair = self.run_pair(seed, given)
        if pair.difference:
            print(f"On make({seed}):\n{describe(given, pair, show_candidate=True)}")  # For the operator's log.
            raise Invalid(f"Your output differs from the seed's on a hidden input.\n{self.public_example()}")
        return pair

    def run_pair(self, seed, given):
        results = {side: side.run(given) for side in chance.sample([self.seed, self.candidate], 2)}
        pair = Pair(results[self.seed], results[self.candidate])
        if pair.seed.fingerprint == pair.candidate.fingerprint:
            return pair
        # The seed's fetch is never counted, since the candidate could make its own faster.
        expected = replace(self.seed.with_output(pair.seed), seconds=pair.seed.seconds)
        pair = self.compared(expected, self.candidate.with_output(pair.candidate))
        if pair.difference:
            self.check_seed_repeats(seed, given, pair)
        return pair

    def compared(self, seed, candidate):
        if seed.output[0] != candidate.output[0]:
            return Pair(seed, candidate, Difference("", seed.output[1], candidate.output[1]))
        return Pair(seed, candidate, self.comparison.difference(seed.output[1], candidate.output[1]))

    def check_seed_repeats(self, seed, given, pair):
        """Before the candidate is blamed, the seed must give the same output again in another process."""
        if not self.submission.is_seed:
            self.seed.restart()
            pair = self.compared(pair.seed, self.seed.with_output(self.seed.run(given)))
        if pair.difference:
            path, first, second = pair.difference
            first, second = excerpts(first, second)
            refuse(
                f"The seed's output differs from run to run. On make({seed}), output{path} was {first}, then {second}. "
                "Fix its random seeds, leave out times and addresses, and sort whatever comes out of a set. "
                "If only rounding differs, add 'compare: float'."
            )

    def public_example(self):
        """Look for the same fault on inputs that may be shown."""
        spent = 0.0
        for seed in PUBLIC_SEEDS[1:]:
            try:
                pair = self.run_pair(seed, example := self.inputs.of(seed))
            except CandidateError:
                break
            if pair.difference:  # The candidate's output could hold a hidden input by now.
                return describe(example, pair, show_candidate=False)
            if (spent := spent + pair.candidate.seconds) > self.submission.timeout / 10:
                break
        return "No public example shows it. Compare your code with the seed's on unusual and invalid inputs."

    def check_speed(self, pairs):
        if (typical := statistics.median(pair.seed.own_seconds for pair in pairs)) < QUICKEST_SECONDS:
            self.check_outputs_vary(pairs)  # A seed that always fails is quick too, and that is the cause to name.
            refuse(
                f"The inputs are too quick to time: the seed takes {1000 * max(typical, 0):.2g} ms on a typical one. "
                "Have make return larger ones, which take 10 to 100 ms."
            )
        mean = statistics.mean(pair.seed.seconds for pair in pairs)
        if (needed := 1.5 * RECORD_INPUTS * mean) > self.submission.timeout:
            refuse(
                f"The inputs are too slow: the seed takes {1000 * mean:,.0f} ms on each, and a record is checked on "
                f"{RECORD_INPUTS}. Have make return smaller ones, or raise grader.timeout to {needed // 60 + 2:.0f}m."
            )

    def check_other_processes(self):
        for _ in range(OTHER_PROCESSES):
            self.seed.restart()
            self.run_hidden()

    def check_outputs_vary(self, pairs):
        if len({pair.seed.fingerprint for pair in pairs}) > 1:
            return
        last = self.seed.with_output(pairs[-1].seed)
        refuse(
            f"On every input the seed {stated(last)}\nSo code that does no work would pass. Check what "
            f"{self.inputs.file} makes. If the result is left in an argument or a file, time a wrapper that gives it."
        )


def grade(submission):
    grading = Grading(submission)
    grading.warm_up()
    pairs = grading.measure()
    if grading.checks_task:
        grading.check_outputs_vary(pairs)
        grading.check_other_processes()
    seed, candidate = [pair.seed.seconds for pair in pairs], [pair.candidate.seconds for pair in pairs]
    ratio, interval = speedup(seed, candidate)
    seed_ms, candidate_ms = 1000 * statistics.mean(seed), 1000 * statistics.mean(candidate)
    feedback = (
        f"Your outputs match the seed's on {len(pairs)} hidden inputs. "
        f"On average the seed took {seed_ms:,.1f} ms, and your code {candidate_ms:,.1f} ms."
    )
    metrics = {"inputs": len(pairs), "seed_ms": round(seed_ms, 3), "candidate_ms": round(candidate_ms, 3)}
    return Score(ratio, feedback, metrics, interval=interval)


def enough(pairs, timeout):
    spent = sum(pair.seed.seconds for pair in pairs)
    if len(pairs) < FEWEST_INPUTS:
        return len(pairs) > 1 and spent > timeout / 4
    if len(pairs) >= MOST_INPUTS or spent > timeout / 10:
        return True
    # On a busy machine, the target time holds few inputs, and noise would hide a modest gain.
    ratio, (_, high) = speedup([pair.seed.seconds for pair in pairs], [pair.candidate.seconds for pair in pairs])
    return spent > TARGET_SECONDS and high / ratio < 1 + TARGET_PRECISION


def speedup(seed, candidate):
    """The ratio of the total times, and its 95% interval.

    A median or a trimmed mean would be steadier, but would reward code that is fast on most inputs and very slow on a
    few. The machine's load falls on both totals alike, since the two sides take turns in a random order.
    """
    count, seed_total, candidate_total = len(seed), sum(seed), sum(candidate)
    shares = [seed[index] / seed_total - candidate[index] / candidate_total for index in range(count)]
    error = statistics.stdev(shares) * math.sqrt(count)  # Of the ratio's logarithm, by the delta method.
    student_t = 1.96 + 2.4 / (count - 1) + 8.4 / (count - 1) ** 3
    ratio, margin = seed_total / candidate_total, math.exp(student_t * error)
    return ratio, (ratio / margin, ratio * margin)


def describe(given, pair, show_candidate):
    path, expected, found = pair.difference
    lines = [f"Example input: {commands.clip(repr(given), 2000)}"]
    if pair.seed.output[0] != pair.candidate.output[0] or pair.seed.output[0] == "raises":
        lines += [f"The seed {stated(pair.seed)}", f"Your code {stated(pair.candidate)}"]
    else:
        expected, found = excerpts(expected, found) if show_candidate else (commands.clip(repr(expected), 600), "")
        lines += [f"The seed's output{path} is {expected}", f"Yours is {found}"]
    return "\n".join(lines if show_candidate else lines[:-1])


def stated(result):
    verb, value = result.output
    return f"{verb} {value if verb == 'raises' else commands.clip(repr(value), 300)}. {result.errors[:600]}".rstrip()


def excerpts(first, second):
    """Both values as Python writes them, from shortly before the first character that differs."""
    texts = [repr(first), repr(second)]
    start = max(len(os.path.commonprefix(texts)) - 100, 0)  # noqa: RUF071 - these are not paths.
    return [f"{'...' * (start > 0)}{text[start : start + 300]}{'...' * (len(text) > start + 300)}" for text in texts]


def refuse(message):
    raise GraderError(message) from None
