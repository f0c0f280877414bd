"""The settings of co-evolution, which `--set` changes. The defaults are the EvoChamber paper's, where it has any."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from coral_mcp import text
from coral_mcp.agents.population import MAX_AGENTS
from coral_mcp.errors import CoralError
from coral_mcp.task.quantities import AnyCase, Count, Duration, Number
from coral_mcp.task.yaml_file import FileModel

Structure = Literal["voting", "debate", "generator-critic", "decompose"]
Share = Annotated[Number, Field(ge=0, le=1)]
Weight = Annotated[Number, Field(ge=0, le=1000)]
SmallCount = Annotated[int, Field(ge=0, le=20)]
Window = Annotated[Count, Field(le=1000)]
NonNegative = Annotated[int, Field(ge=0, lt=2**31)]
PoolSize = Annotated[Count, Field(le=MAX_AGENTS)]
_UNSET = BeforeValidator(lambda value: None if str(value).lower() in ("none", "auto") else value)


class CoevolutionSettings(FileModel):
    # Switches.
    dreams: bool = True
    routing: Annotated[Literal["weak", "broadcast"], AnyCase] = "weak"
    teams: Annotated[Literal["formula", "random"], AnyCase] = "formula"
    structure: Annotated[Structure | None, AnyCase, _UNSET] = None
    lifecycle: bool = True
    seed: NonNegative = 0

    # Competence and teams.
    start: Share = 0.5
    rate: Share = 0.3
    synergy_rate: Share = 0.3
    synergy_after: NonNegative = 5
    synergy_weight: Weight = 0.3
    diversity_weight: Weight = 0.5
    scout_novelty_weight: Weight = 0.3
    scout_diversity_weight: Weight = 0.5

    # Lessons and rounds.
    recall: SmallCount = 5
    recall_general: SmallCount = 3
    duplicate_above: Share = 0.85
    similar_rounds: SmallCount = 5
    debate_rounds: Annotated[Count, Field(le=10)] = 1

    # Dreams and steps.
    dream_below: Share = 0.6
    insights: Annotated[Count, Field(le=5)] = 2
    step_timeout: Duration = 900
    max_misses: Count = 3
    quorum: Annotated[PoolSize | None, _UNSET] = None

    # The lifecycle.
    review_every: Count = 10
    reward_window: Window = 10
    proven_after: Window = 3
    fork_top: Share = 0.1
    merge_above: Share = 0.95
    merge_after: Count = 10
    prune_below: Share = 0.8
    prune_after: Count = 10
    seed_below: Share = 0.4
    specialize_above: Share = 0.7
    min_size: Annotated[PoolSize | None, _UNSET] = None
    max_size: Annotated[PoolSize | None, _UNSET] = None
    anchor_window: Window = 32

    # Only on a single task.
    rank_window: Window = 20
    plateau: Window = 10
    verify_within: Count = 10
    round_every: NonNegative = 20
    evaluate_every: NonNegative = 3

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.min_size and self.max_size and self.min_size > self.max_size:
            raise ValueError("min_size is above max_size; lower the one or raise the other")
        if self.proven_after > self.reward_window:
            raise ValueError("proven_after is above reward_window; lower the one or raise the other")
        return self


def with_changes(stored: Mapping[str, Any], changes: Mapping[str, Any]) -> CoevolutionSettings:
    for key in sorted(changes.keys() - CoevolutionSettings.model_fields.keys()):
        advice = text.did_you_mean(key, CoevolutionSettings.model_fields)
        raise CoralError(f"Co-evolution has no setting '{text.one_line(key, 60)}'. {advice}")
    try:
        return CoevolutionSettings.model_validate({**stored, **changes})
    except ValidationError as error:
        problem = error.errors()[0]
        where = f" {problem['loc'][0]}" if problem["loc"] else ""
        raise CoralError(f"--set{where}: {problem['msg'].removeprefix('Value error, ')}.") from None
