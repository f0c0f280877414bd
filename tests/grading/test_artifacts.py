"""`grader.keep`: the files that gradings produce, such as a trained model."""

import os

import pytest

from coral_mcp.concurrency import in_thread
from coral_mcp.errors import CoralError
from tests.support.browser import operator_client
from tests.support.live import connect, live_run
from tests.support.reusable import all_it_can_read
from tests.support.runs import eventually, invoke, invoke_json, started, write_task

pytestmark = pytest.mark.anyio
SIZE = 2 * 2**20 + 5
"""Several pieces."""


def training(score, *more):
    lines = ["import os", "def run():", f"open('model.bin', 'w').write('{score}' * {SIZE})", *more, f"return {score}"]
    return "\n".join(lines[:2]) + "".join(f"\n    {line}" for line in lines[2:])


def kept(live):
    """The attempts that have artifacts. The run folder must hold no others."""
    ids = sorted(each.id for each in live.store.attempts.each() if live.shown(each.id)["artifacts"])
    return ids if len(os.listdir(live.store.folder.artifacts)) == len(ids) else None


async def test_a_model_is_exported_for_the_operator_alone(tmp_path, backend_name):
    more = [
        "os.mkdir('out')",
        "open('out/s3cret', 'w')",
        "open('other', 'w')",
        "os.symlink('../model.bin', 'out/best')",
    ]
    hostile = ["os.symlink('/etc/passwd', 'out/link')", "os.symlink('/etc', 'out/etc')", "os.mkfifo('out/pipe')"]
    seed = {"solution.py": training(7, *more, *hostile)}
    async with live_run(tmp_path, sandbox=backend_name, seed=seed, grader={"keep": ["*.bin", "out/"]}) as live:
        assert "s3cret" not in await all_it_can_read(await live.join("ann"), {"id": "a0"})
        async with operator_client(live.run.dashboard_url()) as client:
            assert "out/s3cret</code> (0 bytes)" in (await client.get("api/pages/attempt?id=a0")).text
    out = tmp_path / "exported"
    done = invoke_json("export", tmp_path / "run", "--as", "artifacts", "-o", out)
    assert done["files"] == ["model.bin", "out/best", "out/s3cret"]
    assert (out / "model.bin").read_text() == (out / "out/best").read_text() == "7" * SIZE
    assert not any(path.is_symlink() for path in out.rglob("*"))
    shown = invoke("show", tmp_path / "run").output
    assert all(words in shown for words in ("model.bin (2 MB)", "out/link", "out/pipe"))


async def test_only_the_leaders_keep_theirs_through_voids_and_regrades(tmp_path):
    grader = {"keep": {"files": "model.bin", "top": 2}, "trial": True}
    async with live_run(tmp_path, seed={"solution.py": training(1)}, grader=grader) as live:
        ann = await live.join("ann")
        for score in (5, 3, 2):
            await ann.submit(training(score))
        await ann.submit(training(9), trial=True)
        await in_thread(eventually, lambda: kept(live) == ["a1", "a2"])
        await in_thread(live.run.void, "a1")
        assert kept(live) == ["a2"]
        with pytest.raises(CoralError, match="coral-mcp regrade a3"):
            live.run.export("artifacts", tmp_path / "none", attempt="a3")
        await in_thread(live.run.regrade, "a2", "a3")
        await in_thread(eventually, lambda: kept(live) == ["a2", "a3"])
        assert (live.run.export("artifacts", tmp_path / "best").path / "model.bin").read_text() == "3" * SIZE


def forging(listing, piece=b"x"):
    """Code that takes over the program that answers the host."""
    reply = f"lambda request, root: {listing.encode()!r} if request['op'] == 'list' else {piece!r}"
    return f"from coral_mcp.guest import artifacts; artifacts.handle = {reply}"


async def test_hostile_files_cost_the_artifacts_but_not_the_score(tmp_path):
    tricks = {
        "larger than 3 MB (grader.keep.size)": "open('huge.bin', 'w').truncate(2**30)",
        "no file that matches": "os.remove('model.bin')",
        "valid name: ../../../escaped.bin, /escaped.bin": forging('{"../../../escaped.bin": 1, "/escaped.bin": 1}'),
        "changed while": forging('{"a.bin": 1}', b"more than it said"),
        "garbled": forging('{"a.bin": -5}'),
        "could not be written": forging('{"a.bin": 1, "a.bin/b.bin": 1}'),
        "had ended": "from coral_mcp.guest import artifacts; artifacts.handle = lambda *_: os._exit(0)",
    }
    grader = {"keep": {"files": "*.bin", "size": "3MB", "top": 100}}
    async with live_run(tmp_path, seed={"solution.py": training(1)}, grader=grader) as live:
        ann = await live.join("ann")
        for why, trick in tricks.items():
            result = await ann.submit(training(2, trick))
            assert (result["score"], result["feedback"]) == (2, "")
            assert why in live.shown(result["id"])["log"]
        assert kept(live) == ["a0"]
        assert any("a1 has no artifacts" in event.text for event in live.store.events.after(0))
    assert not list(tmp_path.rglob("escaped.bin"))


@pytest.mark.full
async def test_a_noisy_attempts_files_come_from_one_of_its_own_gradings_that_counted(tmp_path):
    noisy = "import random\ndef run():\n    score = {} + random.random()\n    print(score, file=open('score', 'w'))\n"
    noisy += "    return score"
    grader = {"keep": "score", "repeats": 2, "confirm": 2}
    async with live_run(tmp_path, seed={"solution.py": noisy.format(0)}, grader=grader) as live:
        await (await live.join("ann")).submit(noisy.format(10))
        await in_thread(eventually, lambda: kept(live) == ["a0", "a1"])
        for attempt in live.store.attempts.each():
            folder = live.run.export("artifacts", tmp_path / attempt.id, attempt=attempt.id).path
            samples = (live.store.scores.samples(attempt.number, kind) for kind in ("pair", "search"))
            scores = [sample.score for sample in next(filter(None, samples))]
            assert sum(scores) / len(scores) == pytest.approx(attempt.score)
            assert float((folder / "score").read_text()) in scores


@pytest.mark.full
async def test_a_copy_that_a_kill_interrupts_is_removed_and_made_again(tmp_path):
    gate = tmp_path / "shared"
    gate.mkdir()
    stalling = [
        "import time; from coral_mcp.guest import artifacts; plain = artifacts.handle",
        f"stalls = lambda request: request.get('offset') and not os.listdir({str(gate)!r})",
        "artifacts.handle = lambda request, root: time.sleep(600) if stalls(request) else plain(request, root)",
    ]
    settings = {"grader": {"keep": "model.bin"}, "data": {"gate": str(gate)}}
    task = write_task(tmp_path / "task", seed={"solution.py": training(1)}, **settings)
    root = tmp_path / "run/artifacts"
    with started("serve", task, "--run-dir", "run", "--sandbox", "process", cwd=tmp_path) as server:
        async with connect(**server.invite("ann")) as ann:
            await ann.submit(training(2, *stalling), wait_seconds=0)
        eventually(lambda: len(list(root.glob("*/model.bin"))) == 2)
        server.kill()
    (gate / "open").mkdir()
    with started("resume", "run", cwd=tmp_path):
        eventually(lambda: invoke_json("show", tmp_path / "run", "a1")["artifacts"])
    assert sorted(each.read_text() for each in root.glob("*/model.bin")) == ["1" * SIZE, "2" * SIZE]
