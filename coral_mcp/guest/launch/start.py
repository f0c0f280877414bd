"""Splits into a supervisor and a confined guest."""

from __future__ import annotations

import json
import os
import resource
import sys

from coral_mcp.guest.launch import READY, kernel
from coral_mcp.guest.launch.plan import Plan, Walls
from coral_mcp.guest.launch.supervisor import Supervisor

_LINUX = sys.platform == "linux"


def main() -> None:
    plan: Plan = json.loads(sys.argv.pop())
    for name in ("work", "home", "tmp"):
        os.makedirs(os.path.join(plan["scratch"], name), 0o700, exist_ok=True)
    if _LINUX:
        kernel.drop_privileges()
        kernel.prctl(kernel.SET_CHILD_SUBREAPER, 1)
        # Keeps the guest, which has the same user, out of the supervisor's memory and descriptors.
        kernel.prctl(kernel.SET_DUMPABLE, 0)
    supervisor = Supervisor(plan.get("lifeline"))
    if guest := os.fork():
        os._exit(supervisor.watch(guest))
    supervisor.leave()
    _confine(plan)
    os.write(1, READY)
    name = f"coral_mcp.guest.{plan['guest']}"
    __import__(name)
    sys.modules[name].main()


def _confine(plan: Plan) -> None:
    os.setsid()
    os.chdir(os.path.join(plan["scratch"], "work"))
    if _LINUX:
        kernel.prctl(kernel.SET_DUMPABLE, 1)
    if "cores" in plan:
        os.sched_setaffinity(0, plan["cores"])
    ports = []
    if plan["listeners"]:
        from coral_mcp.guest import listeners

        ports = listeners.bind(plan["listeners"])
    if "walls" in plan:
        _wall_in(plan["walls"], ports)
    for name, wanted in {"CORE": 0, **plan.get("rlimits", {})}.items():
        kind = getattr(resource, f"RLIMIT_{name}")
        ceiling = resource.getrlimit(kind)[1]
        limit = wanted if ceiling == resource.RLIM_INFINITY else min(wanted, ceiling)
        resource.setrlimit(kind, (limit, limit))


def _wall_in(walls: Walls, ports: list[int]) -> None:
    from coral_mcp.guest.launch import landlock

    if abi := landlock.version():
        landlock.restrict(walls, ports, abi)
