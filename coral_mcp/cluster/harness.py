"""The server's side of grading on a cluster. A grading whose node is lost starts again on another."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import anyio

from coral_mcp import text
from coral_mcp.cluster.client import (
    ClusterClient,
    ClusterUnreachable,
    describe_reservation,
    reservation_for,
    why_no_node,
)
from coral_mcp.cluster.files import FileIndex, GradeRequest, TaskBundle
from coral_mcp.cluster.wire import ConnectionLost, Header, Wire
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.errors import CoralError, SandboxError
from coral_mcp.grading.outcome import Outcome
from coral_mcp.grading.two_sandboxes import AskJudge, GraderDied
from coral_mcp.sandbox.protocol import Progress
from coral_mcp.store.store import Store
from coral_mcp.store.tasks import StoredTask
from coral_mcp.task.spec import Phase

MAX_SLOTS = 256
MAX_STARTS = 5
"""Of one grading's submitted code, which may itself be what brings its nodes down."""
_TIMED_GAP = "Times are measured on whichever node has room, beside the cluster's other work."
_PATIENCE_SECONDS = 5
_LONGEST_PAUSE = 10
_SHUN_SECONDS = 60
_REMIND_SECONDS = 600
_LOSSES_AT_START = 3


class Cluster:
    """A run's cluster, for all its tasks."""

    def __init__(self, store: Store, link: ClusterClient, sandbox: str, hidden: Sequence[Path]) -> None:
        self.store = store
        self.link = link
        self.sandbox = sandbox
        self.parcels = FileIndex(store.snapshots, hidden)
        self._warned: dict[str, float] = {}

    async def warn(self, warning: str) -> None:
        """Many gradings meet the same trouble at once."""
        if anyio.current_time() - self._warned.get(warning, -math.inf) > _REMIND_SECONDS:
            self._warned[warning] = anyio.current_time()
            await in_thread(self.store.events.add, "warning", warning)


@dataclass(frozen=True)
class _Answer:
    node: str
    header: Header


class ClusterHarness:
    def __init__(self, cluster: Cluster, task: StoredTask, seed_tree: str, ask_judge: AskJudge | None) -> None:
        self.task = task
        self.gaps: tuple[str, ...] = ()
        """Those of every node so far. Each outcome has its own node's."""
        self.environment = ""
        self.slots = 1
        self._cluster = cluster
        self._seed_tree = seed_tree
        self._ask_judge = ask_judge
        self._bundle = reservation_for(task.spec.limits)
        self._shipment: TaskBundle | None = None
        self._refusals: dict[str, tuple[str, float]] = {}

    async def check(self, progress: Progress) -> None:
        """See one node start the task's sandboxes, or raise `CoralError`."""
        refused: dict[str, str] = {}
        losses = 0
        while True:
            nodes = await self._cluster.link.nodes()
            if why := why_no_node(self._bundle, nodes, refused):
                raise CoralError(why)
            try:
                answer = await self._visit(None, "search", progress, refused)
            except ConnectionLost:
                if (losses := losses + 1) == _LOSSES_AT_START:
                    log = self._cluster.store.folder.server_log
                    raise CoralError(f"Nodes keep being lost as they start. {log} or Ray's logs say why.") from None
                continue
            if answer and answer.header["op"] == "ready":
                break
            refused |= {answer.node: answer.header["text"]} if answer and answer.header["op"] == "refused" else {}
        room = sum(node.room(self._bundle) for node in nodes if node.id not in refused)
        self.slots = self.task.spec.grader.workers or min(room, MAX_SLOTS)
        self.gaps, self.environment = self._gaps_of(answer), answer.header["environment"]
        for node, why in refused.items():
            await self._shun(node, why)
        where = self._cluster.link.address
        progress(
            f"Grading on {where}, which has room for {text.plural(room, 'grading')} of {describe_reservation(self._bundle)}"
        )

    def prepare(self) -> AbstractAsyncContextManager[Self]:
        """Nothing is reserved ahead of need, since others may share the cluster."""
        return nullcontext(self)

    async def grade(self, tree: str, phase: Phase) -> Outcome:
        pause, starts = 0.25, list[str]()
        while len(starts) < MAX_STARTS:
            try:
                answer = await self._visit(tree, phase, lambda line: None, None, starts.append)
            except (ConnectionLost, ClusterUnreachable) as trouble:
                lost = "A node or the connection to it was lost. Its gradings start again."
                await self._cluster.warn(lost if isinstance(trouble, ConnectionLost) else f"Grading waits. {trouble}")
                await anyio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
                continue
            if answer and answer.header["op"] == "refused":
                await self._shun(answer.node, answer.header["text"])
            elif answer and answer.header["op"] != "changed":
                return await self._outcome(answer)
        feedback = f"The machine that ran your code was lost {MAX_STARTS} times. Use less memory and fewer processes."
        return Outcome(failure="crashed", feedback=feedback, log=f"Lost on nodes {', '.join(starts)}.")

    async def _outcome(self, answer: _Answer) -> Outcome:
        where = f"Graded on node {answer.node[:8]}."
        if answer.header["op"] == "fault":
            raise SandboxError(f"{answer.header['text']}\n{where}")
        gaps, outcome = self._gaps_of(answer), Outcome(**answer.header["outcome"])
        if not set(gaps) <= set(self.gaps):
            self.gaps = tuple(dict.fromkeys((*self.gaps, *gaps)))
            await in_thread(_report_gaps, self._cluster.store, gaps)
        # An average of repeats may come from any of the nodes.
        gaps = self.gaps if self.task.spec.grader.repeats > 1 else gaps
        outcome = replace(outcome, gaps=gaps, log=f"{outcome.log}\n{where}".lstrip())
        if answer.header["op"] == "died":
            raise GraderDied(outcome)
        return outcome

    def _gaps_of(self, answer: _Answer) -> tuple[str, ...]:
        return (*answer.header["gaps"], *([_TIMED_GAP] if self.task.spec.grader.timed else []))

    async def _shun(self, node: str, why: str) -> None:
        self._refusals[node] = why, anyio.current_time() + _SHUN_SECONDS
        await self._cluster.warn(f"Node {node[:8]} is left out. {why}")

    def _shunned(self) -> dict[str, str]:
        """A node is asked again after a while, since it may have been put right."""
        return {node: why for node, (why, until) in self._refusals.items() if until > anyio.current_time()}

    async def _visit(
        self,
        tree: str | None,
        phase: Phase,
        progress: Progress,
        refused: dict[str, str] | None,
        on_start: Callable[[str], None] = lambda node: None,
    ) -> _Answer | None:
        """None if it is better to ask for room anew."""
        shipment = self._shipment = self._shipment or await in_thread(self._pack)
        avoid = self._shunned() if refused is None else refused
        async with self._cluster.link.ask({"op": "place", "bundle": self._bundle, "avoid": [*avoid]}) as wire:
            placed = await self._placed(wire, avoid, None if refused is None else progress)
            if placed is None:
                return None
            if placed["refusal"]:
                return _Answer(placed["node"], {"op": "refused", "text": placed["refusal"]})
            await wire.send(GradeRequest(task=shipment, gpus=placed["gpus"], tree=tree, phase=phase).model_dump())
            header = await self._converse(wire, progress, lambda: on_start(placed["node"][:8]))
        if header["op"] == "changed":
            self._shipment = None
        return _Answer(placed["node"], header)

    async def _placed(self, wire: Wire, avoid: dict[str, str], progress: Progress | None) -> Header | None:
        """The request stays with Ray while it waits, which is what makes a cluster grow."""

        async def explain_the_wait() -> None:
            await anyio.sleep(_PATIENCE_SECONDS)
            if progress:
                progress("Waiting for room on the cluster")
                return
            while avoid.keys() <= self._shunned().keys():
                try:
                    if why := why_no_node(self._bundle, await self._cluster.link.nodes(), avoid):
                        await self._cluster.warn(f"Grading waits. {why}")
                except ClusterUnreachable:
                    break
                await anyio.sleep(_LONGEST_PAUSE)
            tasks.cancel_scope.cancel()

        placed = None
        async with task_group() as tasks:
            tasks.start_soon(explain_the_wait)
            placed, _ = await wire.receive()
            tasks.cancel_scope.cancel()
        return placed

    async def _converse(self, wire: Wire, progress: Progress, on_start: Callable[[], None]) -> Header:
        while True:
            request, _ = await wire.receive()
            if request["op"] == "progress":
                progress(request["text"])
            elif request["op"] == "start":
                on_start()
                await wire.send({})
            elif request["op"] == "judge":
                await wire.send(await self._judge(request))
            elif request["op"] in ("folder", "pieces", "tree", "blobs"):
                await wire.send({}, await in_thread(self._cluster.parcels.answer, request))
            else:
                return request

    async def _judge(self, request: Header) -> Header:
        """Asked from here, so that its key stays on the server and its cost is metered."""
        if self._ask_judge is None:
            return {"error": "The task has no judge."}
        try:
            return {"text": await self._ask_judge(request["system"], request["prompt"])}
        except CoralError as error:
            return {"error": str(error)}

    def _pack(self) -> TaskBundle:
        pack, spec = self._cluster.parcels.pack, self.task.spec
        return TaskBundle(
            sandbox=self._cluster.sandbox,
            spec_json=self.task.spec_json,
            grader=pack(self.task.grader),
            image=pack(Path(spec.dockerfile).parent) if spec.dockerfile else None,
            data={name: pack(Path(path)) for name, path in spec.data.items()},
            seed_tree=self._seed_tree,
        )


def _report_gaps(store: Store, gaps: Sequence[str]) -> None:
    with store.transaction():
        store.settings.gaps = list(dict.fromkeys([*store.settings.gaps, *gaps]))
