import pytest

from tests.support.pool import INSIGHT, pool_run, write_stream

pytestmark = pytest.mark.anyio


async def test_a_failure_leads_through_five_phases_to_an_insight_for_only_the_weak(tmp_path):
    async with pool_run(tmp_path, "abcdefg", task=write_stream(tmp_path, 2)) as pool:
        await pool.play_to_the_end()
        first, second = pool.rounds()
        dream = pool.dreams()[0]
        steps = pool.steps(dream)
        phases = list(dict.fromkeys(step.phase for step in steps))
        assert phases == ["reflect", "contrast", "imagine", "debate", "crystallize", "verify"]
        assert (first.reward, dream.cause, dream.remark) == (0, "failure", "Verified: 1 of 1 insight.")
        assert steps[-1].agent not in first.team
        taught = pool.rows("SELECT pupil FROM teachings WHERE insight = 1")
        assert {each.pupil for each in taught} == set(first.team)
        assert not any(INSIGHT in step.prompt for step in pool.steps(second))


async def one_dream(tmp_path, script=lambda asked: {}, names="abcdefg", **rules):
    async with pool_run(tmp_path, names, script, task=write_stream(tmp_path), rules=rules) as pool:
        await pool.play_to_the_end()
        dream = next(iter(pool.dreams()), None)
        return dream, pool, {name for name in names if pool.lessons(name)}


async def test_each_phase_is_shown_what_the_one_before_gave(tmp_path):
    def script(asked):
        return {"items": ["2"] if asked.agent in "ab" else ["3"]} if asked.phase == "debate" else {}

    dream, pool, _ = await one_dream(tmp_path, script, "abc")
    for phase, before in (("contrast", "diagnosis"), ("imagine", "contrast"), ("debate", "strategy")):
        assert all(f"{before} of {name}" in each.prompt for each in pool.of(phase) for name in "abc")
    assert all(
        [name for name in "abc" if f"work of {name}" in each.prompt] == [each.agent] for each in pool.of("reflect")
    )
    (last,) = pool.of("crystallize")
    assert [name for name in "abc" if f"strategy of {name}" in last.prompt] == [dream.team[1]]


async def test_an_insight_that_the_grader_does_not_bear_out_goes_to_nobody(tmp_path):
    dream, _, taught = await one_dream(tmp_path, lambda asked: {"answer": "8"}, "a")
    assert (dream.remark, taught) == ("Verified: 0 of 1 insight.", set())


async def test_a_dream_ends_when_the_debate_leaves_nothing(tmp_path):
    dream, pool, _ = await one_dream(tmp_path, lambda asked: {"items": []} if asked.phase == "debate" else {}, "abc")
    assert (dream.remark, pool.of("crystallize")) == ("None of 3 candidates survived the debate.", [])


async def test_broadcast_teaches_everyone(tmp_path):
    assert (await one_dream(tmp_path, names="abcd", routing="broadcast"))[2] == set("abcd")


async def test_dreams_can_be_switched_off(tmp_path):
    assert (await one_dream(tmp_path, names="a", dreams=False))[0] is None


@pytest.mark.parametrize(("right", "cause"), [("ab", "disagreement"), ("abc", None)])
async def test_a_success_is_dreamt_on_only_if_the_members_disagreed(tmp_path, right, cause):
    dream, _, _ = await one_dream(tmp_path, lambda asked: {"answer": "4242"} if asked.agent in right else {}, "abc")
    assert (dream and dream.cause) == cause


async def test_a_member_that_falls_silent_costs_the_dream_one_time_out(tmp_path):
    def script(asked):
        return None if (asked.agent, asked.phase) == ("a", "contrast") else {}

    dream, pool, taught = await one_dream(tmp_path, script, "abc", step_timeout=1)
    assert [each.phase for each in pool.asked if each.agent == "a"][-1] == "contrast"
    assert (dream.remark, taught) == ("Verified: 1 of 1 insight.", set("abc"))


async def test_an_insight_cannot_simply_carry_the_answer(tmp_path):
    def script(asked):
        return None if asked.phase == "crystallize" else {"answer": "4242" if asked.agent == "a" else "7"}

    async with pool_run(tmp_path, script=script, task=write_stream(tmp_path)) as pool:
        await pool.play(lambda: (meeting := pool.open_meeting()) and meeting.phase == "crystallize")
        leader = pool.members[pool.open_meeting().team[0]]
        step = f"t{pool.open_step(leader.name).id}"
        assert "quotes the answer" in await leader.refused("answer_step", step=step, items=["Say 4242."])
        assert "at most 2 insights" in await leader.refused("answer_step", step=step, items=["a", "b"], general=["c"])


async def test_a_new_insight_is_shown_once_whatever_the_niche_and_then_only_in_its_own(tmp_path):
    stream = write_stream(tmp_path, 4, ("sums", "maps", "maps", "sums"))

    def script(asked):
        return {} if "q0" in asked.prompt or "Round r1," in asked.prompt else {"answer": "4242"}

    async with pool_run(
        tmp_path, script=lambda asked: {} if asked.phase == "verify" else script(asked), task=stream
    ) as pool:
        await pool.play_to_the_end()
        steps = [pool.steps(each) for each in pool.rounds()[1:]]
        assert [{step.agent for step in each if INSIGHT in step.prompt} for each in steps] == [
            set("abc"),
            set(),
            set("abc"),
        ]
