"""A small co-evolving stream, written straight into a store, whose figures tests can work out."""

import time
from dataclasses import replace

from coral_mcp.coevolution.meeting_tables import Problem, Teaching
from coral_mcp.coevolution.member_tables import Average, Decision, Lesson, PoolOutcome
from coral_mcp.coevolution.pool import Pool
from coral_mcp.run import members
from coral_mcp.run.create import add_task, create_run
from coral_mcp.run.source_files import size_limits
from coral_mcp.store.attempts import AttemptDetails
from coral_mcp.store.spend import Charge, Tokens
from coral_mcp.store.store import Store
from coral_mcp.task.load import load_task
from coral_mcp.workspace.seed import read_seed
from tests.support.runs import write_files, write_task

SETTINGS = {"dreams": True, "routing": "weak", "teams": "formula", "structure": None, "lifecycle": True}
SETTINGS |= {"start": 0.5, "anchor_window": 2, "reward_window": 2}
# The niche, direction, the scores worth 0 and 1, and the team's score. The rewards are 1, 0.25, 0 and 0.75.
PROBLEMS = [
    ("sums", "maximize", 0, 1, 1),
    ("routes", "minimize", 10, 2, 8),
    ("sums", "maximize", 0, 1, 0),
    ("routes", "maximize", 2, 10, 8),
]
TEAM = ("ann", "bob", "cat")


def source(folder, number, direction="maximize"):
    return load_task(str(write_task(folder / f"p{number}", name=f"p{number}", direction=direction)))


def empty_stream(folder, niches=("sums", "routes", "sums", "routes", "words"), **settings):
    store = Store(create_run(source(folder, 1), folder / "run"))
    store.settings.coevolution = SETTINGS | settings
    store.settings.stream = {"name": "quiz", "file": str(folder / "quiz.jsonl")}
    with store.transaction():
        for number, niche in enumerate(niches, 1):
            Pool(store).problems.add(
                Problem(number, f"p{number}", niche, "answer", '{"answer": "hidden-42"}', None, 0, 1)
            )
    return store


def graded(store, task, agent, score, title="An answer"):
    task = store.tasks.get(task)
    seed = store.attempts.get(task.seed)
    about = {"task": task.name, "agent": agent, "title": title, "parent": seed.number, "tree": seed.tree}
    attempt = store.attempts.add(store.attempts.next_number(), **about, commit=seed.commit)
    result = {"status": "improved", "score": score, "merit": task.direction.merit(score), "graded": attempt.submitted}
    store.attempts.save_grade(replace(attempt, **result), AttemptDetails())
    return attempt.number


def meet(store, kind, number, niche, team=TEAM, **columns):
    about = {"task": f"p{number}", "problem": number, "niche": niche, "subject": "", "after": number - 1}
    return Pool(store).meetings.add(kind, team, {team[0]: {"competence": 0.5}}, **about, **columns)


def full_stream(folder, words="Check the carry."):
    """`words` goes wherever an agent's text can. The answers are a1, a3, a5 and a8, and a6 is a dream's retry."""
    store = empty_stream(folder)
    with store.transaction():
        for name in (*TEAM, "ann-2", "dan"):
            members.admit(store, name, None, None)
        store.agents.update("cat", brand="codex")
        for number, (niche, direction, worst, best, score) in enumerate(PROBLEMS, 1):
            if number > 1:
                add_task(store, source(folder, number, direction))
            store.db.execute("UPDATE problems SET worst = ?, best = ? WHERE number = ?", worst, best, number)
            _round(store, number, niche, score, (score - worst) / (best - worst), words)
            if number == 3:
                _dream(store, words)
        meet(store, "round", 4, "routes", ended=1)
        _lifecycle(store, words)
    return store


def _round(store, number, niche, score, reward, words):
    pool = Pool(store)
    team = TEAM if number < 4 else TEAM[:2]
    attempt = graded(store, f"p{number}", "ann", score, words)
    result = {"attempt": attempt, "reward": reward, "ended": 1, "started": 0, "phase": "solve", "remark": words}
    meeting = meet(store, "round", number, niche, team, structure="voting" if number < 4 else "debate", **result)
    pool.steps.close(pool.steps.add(meeting, "ann", words, (words,), None), "answered", choice=words)
    index = (1, 0.5, 0.25, 0.15)[number - 1]
    pool.outcomes.add(PoolOutcome(number, attempt, niche, "ann", reward, 3, index, time.time()), team)


def _dream(store, words):
    pool = Pool(store)
    dream = meet(store, "dream", 3, "sums", cause="failure", round=3, phase="reflect", remark=words)
    step = pool.steps.add(dream, "ann", f"Why did it fail? {words}", (), None)
    pool.steps.close(step, "answered", tree=_draft(store, words), text=words, items=(words,), general=(words,))
    pool.steps.close(pool.steps.add(dream, "bob", words, (), None), "missed")
    pool.meetings.update(dream, started=100, ended=200)
    for agent, created, cost in (("ann", 99, 1), ("ann", 100, 2), ("bob", 150, 4), ("cat", 150, 8), ("bob", 201, 16)):
        store.spend.add_reported(agent, store.agents.get(agent).brand, Charge("m", Tokens(), cost))
        store.db.execute("UPDATE spend SET created = ? WHERE cost = ?", created, cost)
    for general in (False, True):
        pool.insights.add(dream.id, "ann", "sums", general, words)
    insight = pool.insights.find(1)
    pool.insights.set_state(insight, "verified", graded(store, "p3", "ann", 1))
    pool.insights.add_teaching(insight, Teaching("bob", 0.2, 0.5))
    pool.insights.add_teaching(insight, Teaching("ann", 0.4, 0.5))
    pool.lessons.save(Lesson("bob", "sums", words, insight.id))


def _draft(store, words):
    folder = write_files(store.folder.path.parent / "draft", {"answer.txt": f"Drafted. {words}"})
    return store.snapshots.add_tree(
        read_seed(store.snapshots.add_blob, folder, size_limits(store.tasks.first().spec), ()).files
    )


def _lifecycle(store, words):
    pool = Pool(store)
    for agent, niche, value in (("ann", "sums", 0.9), ("ann", "routes", 0.6), ("bob", "sums", 0.2), ("bob", words, 0)):
        pool.members.set_competence(agent, niche, Average(value, 2))
    pool.members.add("ann-2", "fork", "ann")
    pool.members.add("dan", "seed")
    pool.members.update("bob", misses=1)
    pool.members.update("ann-2", speciality=words)
    pool.members.add_decision(Decision("fork", "ann-2", "ann", words, {"rolling_reward": 0.875}, after=4))
    pool.members.add_decision(Decision("merge", "cat", "bob", None, {"overlap": 0.97}, after=4))
    pool.members.add_decision(Decision("seed", "dan", None, "routes", {"best_competence": 0.35}, after=4))
    pool.members.add_decision(Decision("prune", "dan", None, None, {"low_streak": 10}, after=4))
    for name in ("cat", "dan"):
        store.agents.update(name, state="removed")
