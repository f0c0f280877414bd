"""Notes and skills."""

import os

import anyio
import pytest
from ruamel.yaml import YAML

from tests.support.live import live_run
from tests.support.runs import write_files

pytestmark = pytest.mark.anyio

SKILL = {"name": "polish", "description": 'Polishes: "fast" #1', "instructions": "Run scripts/go.sh."}


@pytest.fixture(scope="module")
async def live(tmp_path_factory):
    """One run for the tests that need no settings. Each joins it with agents of its own."""
    async with live_run(tmp_path_factory.mktemp("shared"), limits={"note": 50, "skill": "1KB"}) as run:
        yield run


async def new_note(member, **arguments):
    return (await member.call("write_note", **arguments)).meta["note"]


async def test_additions_at_once_lose_nothing(live):
    agents = [await live.join(f"agent-{index}") for index in range(6)]
    note = await new_note(agents[0], title="Dead ends", body="First.")
    async with anyio.create_task_group() as tasks:
        for agent in agents:
            tasks.start_soon(lambda agent=agent: agent.call("write_note", note=note, body=f"From {agent.name}."))
    text = await agents[1].text("read_note", note=note)
    assert [text.count(f"From {agent.name}.") for agent in agents] == [1] * 6


async def test_a_write_that_is_retried_even_after_others_is_kept_once(live):
    ada = await live.join("ada")
    first = await new_note(ada, title="One", body="First.")
    writes = [{"title": "One", "body": "First."}, {"body": "Second."}, {"note": first, "body": "More."}]
    ids = [await new_note(ada, **each) for each in writes * 2]
    assert ids == [first, ids[1], first] * 2
    text = await ada.text("read_note", note=first)
    assert (text.count("First."), text.count("More.")) == (1, 1)


async def test_superseded_notes_leave_the_index_and_stay_readable(live):
    sue = await live.join("sue")
    old = await new_note(sue, title="Old", body="Annealing is slow.")
    assert "no note 'n99'" in await sue.refused("write_note", body="Lost?", supersedes=[old, "n99"])
    new = await new_note(sue, title="Merged", body="Annealing works.", supersedes=[old])
    index = await sue.text("search_knowledge")
    assert (f"Note {new} " in index, f"Note {old} " in index) == (True, False)
    _, first, second = (await sue.text("search_knowledge", query="annealing")).splitlines()
    assert first.startswith(f"Note {new} by")
    assert second.startswith(f"Note {old} (superseded by {new}) by")
    assert f"Superseded by {new}.\n\nAnnealing is slow." in await sue.text("read_note", note=old)
    assert (await sue.text("write_note", note=old, body="Late.")).startswith(f"Saved note {new}.")


async def test_a_skill_is_a_versioned_agent_skills_folder_outside_snapshots(live):
    ann, bob = await live.join("ann"), await live.join("bob")
    write_files(ann.workspace, {"data.bin": b"\0\1"})
    files = [{"path": "scripts/go.sh", "content": "#!/bin/sh\n"}, {"path": "data.bin"}]
    for _ in range(2):
        assert "version 1" in await ann.text("publish_skill", **SKILL, files=files)
    assert "Run scripts/go.sh." in await bob.text("use_skill", name="polish")
    folder = bob.workspace / ".agents" / "skills" / "polish"
    front = YAML(typ="safe").load((folder / "SKILL.md").read_text().split("---\n")[1])
    assert front == {"name": "polish", "description": SKILL["description"]}
    assert (os.access(folder / "scripts" / "go.sh", os.X_OK), (folder / "data.bin").read_bytes()) == (True, b"\0\1")
    assert (await bob.submit())["id"] == "a0"
    assert "version 2" in await bob.text("publish_skill", **SKILL)
    await bob.call("use_skill", name="polish")
    assert os.listdir(folder) == ["SKILL.md"]


async def test_no_link_or_dots_lead_out_of_a_skill(live, tmp_path):
    outside = write_files(tmp_path / "outside", {"skills/linked/keep.txt": "s3cret"})
    cy, skill = await live.join("cy"), SKILL | {"name": "linked"}
    (cy.workspace / "leak").symlink_to(outside / "skills/linked/keep.txt")
    (cy.workspace / ".agents").symlink_to(outside)
    for file in (
        {"path": "../x", "content": ""},
        {"path": "/x", "content": ""},
        {"path": "leak"},
        {"path": "../../run.db"},
    ):
        assert await cy.refused("publish_skill", **skill, files=[file])
    for name in ("../polish", "Polish", "a--b", "", "a" * 65, "polish\n"):
        assert "name is 1 to 64" in await cy.refused("publish_skill", **SKILL | {"name": name})
    await cy.call("publish_skill", **skill)
    await cy.call("use_skill", name="linked")
    assert os.listdir(outside / "skills" / "linked") == ["keep.txt"]


async def test_a_users_own_skill_of_the_same_name_is_kept(live, tmp_path):
    mine = write_files(tmp_path / "mine", {".agents/skills/mine/SKILL.md": "Mine."})
    dan = await live.join("dan", workspace=mine)
    await dan.call("publish_skill", **SKILL | {"name": "mine"})
    assert "Not copied" in await dan.text("use_skill", name="mine")
    assert (mine / ".agents/skills/mine/SKILL.md").read_text() == "Mine."


async def test_a_skill_never_replaces_a_link_in_the_users_folder(live, tmp_path):
    mine = tmp_path / "mine"
    (mine / "shared").mkdir(parents=True)
    (mine / ".agents").symlink_to("shared")
    eve = await live.join("eve", mine)
    await eve.call("publish_skill", **SKILL | {"name": "rub"})
    assert "Not copied" in await eve.text("use_skill", name="rub")
    assert (mine / ".agents").is_symlink()


async def test_notes_and_skills_past_their_limits_are_refused_by_name(live):
    fay = await live.join("fay")
    before = await fay.text("search_knowledge")
    assert "limits.note" in await fay.refused("write_note", body="x" * 51)
    large = [{"path": "x", "content": "x" * 1024}]
    assert "limits.skill" in await fay.refused("publish_skill", **SKILL | {"name": "large"}, files=large)
    assert await fay.text("search_knowledge") == before


async def test_a_skills_name_stays_text_in_its_manifest(live):
    gil = await live.join("gil")
    await gil.call("publish_skill", name="null", description="Nothing.", instructions="Wait.")
    await gil.call("use_skill", name="null")
    assert 'name: "null"\n' in (gil.workspace / ".agents/skills/null/SKILL.md").read_text()
