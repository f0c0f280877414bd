"""A simulated member. All are alike, and each knows only the text of its steps since its problem was stated."""

import re
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from random import Random

from benchmarks.coevolution import world
from benchmarks.coevolution.world import Lesson, Problem, World, lessons_in

Reply = dict[str, str | list[str]]
"""The arguments of `answer_step`."""
STRUCTURES = ("voting", "debate", "generator-critic", "decompose")
UNTRIED = 0.5
"""What an anchor expects of a structure that it is shown no round of."""

_HEAD = re.compile(r"# Step (t\d+): (\w+)")
_PROBLEM = re.compile(r"^## Problem (\S+)", re.MULTILINE)
_ANSWER = re.compile(r"^> Answer: (\d+)", re.MULTILINE)


@dataclass(frozen=True)
class Turn:
    prompt: str
    problem: Problem
    shown: list[Lesson]
    """Those on the problem's features, from its memory and from its teammates."""
    own: str
    """Its latest answer to this problem."""
    dice: Random

    def happens(self, chance: float) -> bool:
        return self.dice.random() < chance

    def sees_it(self) -> bool:
        return self.happens(self.problem.chance(self.shown))


class Member:
    def __init__(self, name: str, setting: World) -> None:
        self._name, self._world = name, setting
        self._problem = self._conversation = self._own = ""

    def reply(self, prompt: str) -> Reply:
        if (head := _HEAD.match(prompt)) is None:
            raise ValueError(f"{self._name} expected a step, and read: {prompt}")
        step, phase = head.groups()
        if stated := _PROBLEM.search(prompt):
            self._problem, self._conversation, self._own = stated[1], "", ""
        self._conversation += prompt
        problem = self._world.problem(self._problem)
        shown = [each for each in lessons_in(self._conversation) if each.feature in problem.features]
        tested = lessons_in(prompt.rpartition("## What to do")[2]) if phase == "verify" else []
        dice = self._world.dice(problem.name, self._name, phase, *tested)
        reply = _PHASES[phase](Turn(prompt, problem, shown, self._own, dice))
        self._own = str(reply.get("answer", self._own))
        return {"step": step} | reply


def _choose(turn: Turn) -> Reply:
    past = re.findall(r"^- (\S+) earned ([\d.]+)", turn.prompt, re.MULTILINE)

    def expected(structure: str) -> float:
        return statistics.fmean([float(reward) for used, reward in past if used == structure] or [UNTRIED])

    shuffled = turn.dice.sample(STRUCTURES, len(STRUCTURES))
    return {"choice": shuffled[0] if turn.happens(world.EXPLORES) else max(shuffled, key=expected)}


def _solve(turn: Turn) -> Reply:
    return _explain(turn) | {"answer": turn.problem.answer if turn.sees_it() else turn.dice.choice(turn.problem.wrong)}


def _explain(turn: Turn) -> Reply:
    return {"text": _words(turn.shown)}


def _preferred(turn: Turn) -> str:
    """The right answer, if a draft has it and the member recognises it, and otherwise its own."""
    right = turn.problem.answer
    return right if right in _ANSWER.findall(turn.prompt) and turn.sees_it() else turn.own


def _rebut(turn: Turn) -> Reply:
    return _explain(turn) | {"answer": _preferred(turn)}


def _vote(turn: Turn) -> Reply:
    labels = re.findall(r"^Draft ([A-Z]):", turn.prompt, re.MULTILINE)
    return {"choice": labels[_ANSWER.findall(turn.prompt).index(_preferred(turn))]}


def _criticise(turn: Turn) -> Reply:
    caught = turn.problem.answer not in _ANSWER.findall(turn.prompt) and turn.sees_it()
    return _explain(turn) | {"choice": "reject" if caught else "accept"}


def _split(turn: Turn) -> Reply:
    return {"items": [f"Work out {feature}." for feature in turn.problem.features]}


def _part(turn: Turn) -> Reply:
    return {"text": _words(each for each in turn.shown if f"> Work out {each.feature}." in turn.prompt)}


def _evaluate(turn: Turn) -> Reply:
    finds = world.FINDS_AFTER_SUCCESS if "a reward of 1.00" in turn.prompt else world.FINDS_AFTER_FAILURE
    technique, throw = turn.dice.choice(turn.problem.techniques), turn.dice.random()
    if throw < finds:
        return {"items": [str(technique)]}
    if throw < finds + world.MISLEADS_ITSELF:
        return {"items": [str(turn.dice.choice(world.useless_beside(technique)))]}
    return {}


def _reflect(turn: Turn) -> Reply:
    technique = turn.dice.choice(turn.problem.techniques)
    guess = technique if turn.happens(world.GUESSES_RIGHT) else turn.dice.choice(world.useless_beside(technique))
    return {"text": str(guess)}


def _imagine(turn: Turn) -> Reply:
    return {"items": [str(each) for each in turn.dice.sample(turn.shown, min(len(turn.shown), 3))]}


def _debate(turn: Turn) -> Reply:
    kept = {
        number: lesson
        for number, line in re.findall(r"^(\d+)\. (.+)", turn.prompt, re.MULTILINE)
        for lesson in lessons_in(line)
        if turn.happens(world.KEEPS_A_TECHNIQUE if lesson in turn.problem.techniques else world.KEEPS_A_USELESS_ONE)
    }
    return {"text": _words(kept.values()), "items": list(kept)}


def _crystallize(turn: Turn) -> Reply:
    """Of the strategies that survived the debate, those that the most teammates argued for."""
    (most,) = re.findall(r"(\d+) at most", turn.prompt)
    survivors = re.findall(r"^- (Handle .+)", turn.prompt, re.MULTILINE)
    return {"items": sorted(survivors, key=turn.prompt.count, reverse=True)[: int(most)]}


def _words(lessons: Iterable[Lesson]) -> str:
    return " ".join(map(str, lessons)) or "No method comes to mind."


_PHASES: dict[str, Callable[[Turn], Reply]] = {
    **dict.fromkeys(("solve", "generate", "revise", "combine", "verify"), _solve),
    **dict.fromkeys(("vote", "decide"), _vote),
    "choose": _choose,
    "rebut": _rebut,
    "criticise": _criticise,
    "split": _split,
    "part": _part,
    "evaluate": _evaluate,
    "reflect": _reflect,
    "contrast": _explain,
    "imagine": _imagine,
    "debate": _debate,
    "crystallize": _crystallize,
}
