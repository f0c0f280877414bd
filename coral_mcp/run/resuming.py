"""Keeps a run resumable: neither a flag that fails nor an agent that cannot start may stand in the way later."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from coral_mcp.agents.brands import load_brand
from coral_mcp.agents.images import check_version, prepare
from coral_mcp.agents.population import AgentSpec
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import CoralError
from coral_mcp.gateway.choices import choices_of
from coral_mcp.run.copies import separate_from_original
from coral_mcp.sandbox.protocol import Backend, Progress
from coral_mcp.store.outage import is_outage
from coral_mcp.store.store import Store

_FLAGS = (
    "budget",
    "choices",
    "sharing",
    "coevolution",
    "spawning",
    "sandbox",
    "grade_on",
    "grade_slots",
    "host",
    "port",
    "url",
)
"""The settings that flags change."""


@contextmanager
def flags_undone_on_failure(store: Store) -> Iterator[None]:
    """If a resume fails before the run opens, restore the settings that it had. Blocks."""
    settings = store.settings
    began = settings.running_since
    _drop_bad_versions(store)
    separate_from_original(store)  # Or a copy would get the original's address back.
    before = {name: getattr(settings, name) for name in _FLAGS}
    try:
        yield
    except Exception as error:
        if began and settings.running_since == began and not is_outage(error):
            with store.transaction():
                for name, value in before.items():
                    setattr(settings, name, value)
        raise


def _drop_bad_versions(store: Store) -> None:
    """Release 0.1.0 stored a refused `--agent-version`, and no flag clears one."""
    choices, good = choices_of(store), {}
    for name, version in choices.versions.items():
        with suppress(CoralError):
            check_version(name, load_brand(name, store.folder), version)
            good[name] = version
    if good != choices.versions:
        store.settings.choices = choices.model_copy(update={"versions": good}).model_dump()


async def startable(store: Store, backend: Backend, wanted: Sequence[AgentSpec], progress: Progress) -> list[AgentSpec]:
    """Leave out agents that have never worked and cannot start. The supervisor parks them, with the reason.

    An agent that has worked stays in, so that a key which is merely not exported stops the resume at once.
    """
    untried = await in_thread(lambda: {each.name for each in store.agents.all() if each.connected is None})
    spec, choices = await in_thread(lambda: (store.tasks.first().spec, choices_of(store)))
    unable = set()
    for kind, member in {each.model_choice: each for each in wanted if each.name in untried}.items():
        try:
            await prepare(backend, spec, [member], progress, choices, store.folder)
        except CoralError:
            unable.add(kind)
    return [each for each in wanted if not (each.name in untried and each.model_choice in unable)]
