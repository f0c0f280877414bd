"""The server and a node's workshop, joined by a socket in place of Ray."""

import socket
from contextlib import AsyncExitStack, asynccontextmanager

import pytest

from coral_mcp.cluster import harness, worker
from coral_mcp.cluster.wire import ConnectionLost, wire_on
from coral_mcp.concurrency import task_group
from coral_mcp.run.create import create_run
from coral_mcp.store.store import Store
from coral_mcp.task.load import load_task
from tests.support.runs import write_task

pytestmark = pytest.mark.anyio


class ShakyLink:
    """Its first few connections break before they reach the node."""

    def __init__(self, node, breaks):
        self.node, self.breaks = node, breaks

    @asynccontextmanager
    async def ask(self, request):
        if self.breaks:
            self.breaks -= 1
            raise ConnectionLost
        ours, theirs = socket.socketpair()
        async with wire_on(theirs.dup()) as placer:
            await placer.send({"node": "one", "gpus": [], "refusal": None})
        async with task_group() as tasks, wire_on(ours) as wire:
            tasks.start_soon(self.node.serve, theirs)
            yield wire


async def test_code_that_brings_down_every_node_crashes_and_other_losses_do_not_count(tmp_path, monkeypatch):
    victims = []

    async def bring_down(sandboxes, order):
        victims.append(order.tree)
        assert len(victims) <= 2
        raise ConnectionLost

    monkeypatch.setattr(harness, "MAX_STARTS", 2)
    monkeypatch.setattr(harness, "_LONGEST_PAUSE", 0)
    (tmp_path / "node").mkdir()
    with Store(create_run(load_task(str(write_task(tmp_path / "task"))), tmp_path / "run")) as store:
        async with AsyncExitStack() as backends:
            link = ShakyLink(worker.Worker(tmp_path / "node", (), backends), breaks=3)
            tree = store.attempts.get(0).tree
            remote = harness.ClusterHarness(
                harness.Cluster(store, link, "process", ()), store.tasks.first(), tree, None
            )
            assert (await remote.grade(tree, "search")).score is not None
            monkeypatch.setattr(worker, "_grade", bring_down)
            outcome = await remote.grade(tree, "search")
    assert (outcome.failure, victims) == ("crashed", [tree, tree])
    assert "lost 2 times" in outcome.feedback
