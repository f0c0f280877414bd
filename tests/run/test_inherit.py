import json

import anyio
import pytest

from coral_mcp import Run, RunConfig
from coral_mcp.run.brief import recap
from tests.support.live import live_run
from tests.support.runs import write_files, write_task
from tests.support.stored_runs import cli, contents

pytestmark = pytest.mark.anyio
ALONE = {"attempts": False, "workspaces": False, "notes": False, "skills": False}
SKILL = {"name": "anneal", "description": "Cooling schedule", "instructions": "As in a1."}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    async def work(folder):
        async with live_run(folder) as live:
            ann, bob = await live.join("ann"), await live.join("bob")
            await ann.call("write_note", title="Outdated", body="Wrong.")
            await ann.call("write_note", title="Cooling works", body="See a1.", supersedes=["n1"])
            await bob.call("write_note", note="n2", body="Slowly.")
            await ann.call("publish_skill", **SKILL)
            await bob.call("publish_skill", **SKILL, files=[{"path": "go.sh", "content": "#!/bin/sh\n"}])
            return live.store.folder.path

    return anyio.run(work, tmp_path_factory.mktemp("earlier"))


async def test_isolated_agents_all_get_inherited_knowledge_and_cannot_talk_through_it(tmp_path, earlier):
    before = contents(earlier)
    async with live_run(tmp_path, knowledge_from=earlier, sharing=ALONE) as live:
        ann, cy = await live.join("ann"), await live.join("cy")
        note = await ann.text("read_note", note="n1")
        for words in ("by inherited:ann", "where it was n2", "that run's", "See a1.", "Added by inherited:bob"):
            assert words in note
        assert "is inherited" in await ann.refused("write_note", note="n1", body="Psst.")
        assert "is inherited" in await ann.refused("write_note", body="Psst.", supersedes=["n1"])
        await ann.call("write_note", body="Psst, cooling.")
        await ann.call("publish_skill", **SKILL | {"instructions": "Psst."})
        assert "Psst" in await ann.text("use_skill", name="anneal")
        for query in ("", "cooling"):
            found = await cy.text("search_knowledge", query=query)
            seen = [words in found for words in ("Cooling works", "anneal", "Outdated", "Psst")]
            assert seen == [True, True, False, False]
        used = await cy.text("use_skill", name="anneal")
        assert [words in used for words in ("go.sh", "Inherited from", "Psst")] == [True, True, False]
        assert "Cooling works" not in recap(live.store, live.store.agents.get("ann"))
    assert contents(earlier) == before


async def test_with_knowledge_off_nothing_inherited_is_seen(tmp_path, earlier):
    async with live_run(tmp_path, knowledge_from=earlier, sharing={"knowledge": False}) as live:
        ann = await live.join("ann")
        assert "switched off" in await ann.refused("read_note", note="n1")
        assert "inherited" not in await ann.text("search_knowledge", query="cooling")


def test_the_flag_works_and_knowledge_handed_on_twice_is_marked_once(tmp_path, earlier):
    task = write_task(tmp_path / "task", grader={"workers": 1})
    with Run.start(task, RunConfig(sandbox="process", knowledge_from=earlier), tmp_path / "second") as second:
        assert [note.agent for note in second.notes()] == ["inherited:ann"]
    flags = ["--run-dir", tmp_path / "third", "--sandbox", "process", "--target", 1, "--knowledge-from"]
    assert "not a run folder" in cli("serve", task, *flags, tmp_path / "nowhere", code=1).stderr
    assert not (tmp_path / "third").exists()
    cli("serve", task, *flags, second.path)
    (note,) = json.loads(cli("notes", tmp_path / "third", "--json").stdout)["notes"]
    assert (note["agent"], note["body"].count("Inherited from")) == ("inherited:ann", 1)


def test_notes_export_as_markdown_and_skills_as_folders_beside_the_users_own(tmp_path, earlier):
    cli("export", earlier, "-o", tmp_path / "notes.md")
    notes = (tmp_path / "notes.md").read_text()
    assert notes.startswith("# Cooling works\n")
    assert ("Slowly." in notes, "Outdated" in notes) == (True, False)
    root = write_files(tmp_path / "skills", {"mine/SKILL.md": "mine"})
    cli("export", earlier, "--as", "skills", "-o", root)
    assert sorted(contents(root)) == ["anneal/SKILL.md", "anneal/go.sh", "mine/SKILL.md"]
    assert (root / "anneal/SKILL.md").read_text().startswith("---\nname: anneal\n")
    assert "already exists" in cli("export", earlier, "--as", "skills", "-o", root, code=1).stderr
