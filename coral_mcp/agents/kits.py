"""The kits of a run's brands. One that is missing is prepared when an agent first needs it."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import anyio

from coral_mcp.agents.billing import keep_providers
from coral_mcp.agents.choices import choices_of
from coral_mcp.agents.population import Member
from coral_mcp.agents.preparation import Kit, prepare
from coral_mcp.agents.readers import Wanted
from coral_mcp.agents.site import Site
from coral_mcp.concurrency import in_thread
from coral_mcp.sandbox.needs import recipe_for
from coral_mcp.sandbox.protocol import Recipe
from coral_mcp.store.agents import Agent


class Kits:
    def __init__(self, site: Site, ready: Mapping[str, Kit]) -> None:
        self._site = site
        self._ready = {kit.model_choice or Wanted(label): kit for label, kit in ready.items()}
        self._other: dict[tuple[Wanted, Recipe], Kit] = {}
        self._preparing: defaultdict[str, anyio.Lock] = defaultdict(anyio.Lock)

    async def of(self, agent: Agent) -> Kit:
        """Raises `CoralError`. A failure is not remembered, so the next call tries again."""
        member = Member.of(agent)
        async with self._preparing[member.brand]:
            without_model = self._ready.get(Wanted(member.brand))
            wanted = Wanted(member.brand) if without_model and not without_model.model_choice else member.model_choice
            if wanted not in self._ready:
                self._ready[wanted] = await self._prepare(member)
            return await self._for_task(wanted, agent.task)

    async def _for_task(self, wanted: Wanted, task: str) -> Kit:
        """The tasks of a stream may each need other packages."""
        kit, tasks = self._ready[wanted], self._site.store.tasks
        specs = await in_thread(lambda: (tasks.first().spec, tasks.get(task).spec))
        first, recipe = (recipe_for(spec, "agent", kit.brand.programs) for spec in specs)
        if recipe != first and (wanted, recipe) not in self._other:
            environment = await self._site.backend.prepare(recipe, lambda _: None)
            self._other[wanted, recipe] = replace(kit, environment=environment)
        return self._other.get((wanted, recipe), kit)

    async def _prepare(self, member: Member) -> Kit:
        store, brand = self._site.store, member.brand
        ready = {wanted.brand: kit for wanted, kit in self._ready.items()}
        task, choices = await in_thread(lambda: (store.tasks.first(), choices_of(store)))
        await in_thread(store.events.add, "run", f"Preparing {brand}.")
        prepared = await prepare(self._site.backend, task.spec, [member], lambda _: None, choices, store.folder)
        await in_thread(keep_providers, store, prepared.images.values())
        before = await in_thread(self._site.cost_caveats, ready)
        caveats = await in_thread(self._site.cost_caveats, {**ready, **prepared.images})
        for line in (*prepared.banner, *(each for each in caveats if each not in before)):
            await in_thread(store.events.add, "run", line)  # The operator learns what is billed, as at the start.
        return prepared.images[brand]
