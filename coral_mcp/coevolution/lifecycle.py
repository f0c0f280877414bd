"""Reviews the pool now and then, and carries out what `operators` decides."""

from collections.abc import Mapping
from dataclasses import replace

from coral_mcp.coevolution import context as wording
from coral_mcp.coevolution import lessons, membership, operators
from coral_mcp.coevolution.context import Context
from coral_mcp.coevolution.formulas import Member
from coral_mcp.coevolution.tables import Average, Decision


def review_if_due(context: Context) -> None:
    store, rules = context.store, context.rules
    count = store.pool.outcome_count()
    if not rules.lifecycle or count // rules.review_every <= store.settings.reviewed // rules.review_every:
        return
    store.settings.reviewed = count
    members = {each.name: each for each in membership.read_members(context)}
    for decision in operators.review(list(members.values()), membership.bounds(context), rules):
        done = _OPERATORS[decision.operator](context, decision, members)
        store.pool.add_decision(done)
        store.events.add("agent", _news(done), done.member)


def _fork(context: Context, decision: Decision, members: Mapping[str, Member]) -> Decision:
    store, parent = context.store, context.store.agents.get(str(decision.other))
    best = None if context.on_stream else store.attempts.best(parent.task, parent.name)
    child = context.host.spawn(parent, parent.persona, best).name
    store.pool.join(child, "fork", parent.name)
    store.pool.update(child, speciality=decision.niche)
    # Its counts start again, so that it is not merged back before it has done anything.
    for niche, average in store.pool.competence().get(parent.name, {}).items():
        store.pool.set_competence(child, niche, Average(average.value, 0))
    lessons.hand_on(store, context.rules, parent.name, child)
    return replace(decision, member=child)


def _seed(context: Context, decision: Decision, members: Mapping[str, Member]) -> Decision:
    name = context.host.spawn(context.store.agents.get(str(decision.other)), "", None).name
    context.store.pool.join(name, "seed")
    context.store.pool.update(name, speciality=decision.niche)
    return replace(decision, member=name, other=None)


def _merge(context: Context, decision: Decision, members: Mapping[str, Member]) -> Decision:
    store, gone, kept = context.store, members[decision.member], members[str(decision.other)]
    for niche, theirs in gone.tried.items():
        own = kept.competence[niche]
        tasks = own.tasks + theirs.tasks
        mean = (own.value * own.tasks + theirs.value * theirs.tasks) / tasks
        store.pool.set_competence(kept.name, niche, Average(mean, tasks))
    lessons.hand_on(store, context.rules, gone.name, kept.name)
    store.supervision.order(gone.name, "removed", f"merged into {kept.name}")
    _tell(context, kept.name)
    return decision


def _prune(context: Context, decision: Decision, members: Mapping[str, Member]) -> Decision:
    context.store.supervision.order(decision.member, "removed", "pruned")
    context.store.pool.update(decision.member, low_streak=0)  # The operator may bring it back.
    return decision


def _specialize(context: Context, decision: Decision, members: Mapping[str, Member]) -> Decision:
    context.store.pool.update(decision.member, speciality=decision.niche)
    _tell(context, decision.member)
    return decision


def _tell(context: Context, name: str) -> None:
    """On a stream its next step does that."""
    if not context.on_stream:
        memory = lessons.mind_of(context.store, context.rules, context.store.agents.get(name))
        wording.notify(context, name, "persona", memory)


def _news(decision: Decision) -> str:
    return {
        "fork": f"was forked from {decision.other}",
        "seed": f"was seeded for {decision.niche}",
        "merge": f"was merged into {decision.other}",
        "prune": "was pruned",
        "specialize": f"now specializes in {decision.niche}",
    }[decision.operator]


_OPERATORS = {"fork": _fork, "seed": _seed, "merge": _merge, "prune": _prune, "specialize": _specialize}
