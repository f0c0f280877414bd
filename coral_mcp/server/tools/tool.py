"""What a tool is: a model of its arguments, whose docstring describes it, and a function that answers."""

import inspect
import json
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Generic, ParamSpec, TypeVar

import anyio
import mcp.types
from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from coral_mcp import text
from coral_mcp.errors import Refused
from coral_mcp.run.lifecycle import Run
from coral_mcp.run.sight import Sight
from coral_mcp.store.agents import Agent
from coral_mcp.store.store import Store

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Json = dict[str, Any]


class Arguments(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, coerce_numbers_to_str=True)


def _as_list(value: object) -> object:
    """Some clients send a list as JSON text, and models send a lone item for a list of one."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value if isinstance(value, list) else [value] if value else []


Item = TypeVar("Item")
Many = Annotated[list[Item], BeforeValidator(_as_list)]
Given = TypeVar("Given", bound=Arguments)


@dataclass(frozen=True)
class Caller:
    """The agent that the token names. No argument can change who this is."""

    run: Run
    agent: Agent
    threads: anyio.CapacityLimiter
    """Its own, so that an agent that floods the server only delays itself."""
    deadline: float
    """When a wait has to end for the reply to beat the client's time-out, on the event loop's clock."""

    def waiting(self, seconds: float) -> anyio.CancelScope:
        return anyio.CancelScope(deadline=min(anyio.current_time() + seconds, self.deadline))

    @property
    def store(self) -> Store:
        return self.run.store

    def sight(self) -> Sight:
        """Blocks, as do its methods."""
        return Sight(self.store, self.agent)

    async def blocking(
        self, function: Callable[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        return await anyio.to_thread.run_sync(partial(function, *args, **kwargs), limiter=self.threads)


@dataclass(frozen=True)
class Reply:
    """Clients show a model either the text or the structured form, so each must be complete."""

    text: str
    structured: Json | None = None
    attempt: int | None = None
    """The attempt that it reports."""
    meta: Json | None = None


@dataclass(frozen=True)
class Tool(Generic[Given]):
    name: str
    arguments: type[Given]
    answer: Callable[[Caller, Given], Awaitable[Reply]]
    read_only: bool = False
    reports_a_grade: bool = False
    output: Json | None = None

    def describe(self) -> mcp.types.Tool:
        schema = self.arguments.model_json_schema()
        description = " ".join(inspect.cleandoc(schema.pop("description")).split())
        hints = mcp.types.ToolAnnotations(read_only_hint=self.read_only, open_world_hint=False)
        if not self.read_only:
            hints.destructive_hint = self.name == "checkout_attempt"
        flat = _flatten(schema, schema.pop("$defs", {}))
        return mcp.types.Tool(
            name=self.name, description=description, input_schema=flat, output_schema=self.output, annotations=hints
        )

    def parse(self, given: Mapping[str, Any]) -> Given:
        try:
            return self.arguments.model_validate({key: value for key, value in given.items() if value is not None})
        except ValidationError as error:
            raise Refused(" ".join(self._explain(each) for each in error.errors()[:4])) from None

    def _explain(self, error: Mapping[str, Any]) -> str:
        name = text.one_line(".".join(map(str, error["loc"])), 80)
        if error["type"] == "extra_forbidden" and len(error["loc"]) == 1:
            return f"{self.name} has no argument '{name}'. {text.did_you_mean(name, self.arguments.model_fields)}"
        if error["type"] == "missing":
            return f"'{name}' is required."
        return f"'{name}': {error['msg'].removeprefix('Value error, ')}."


def in_a_thread(answer: Callable[[Caller, Given], str | Reply]) -> Callable[[Caller, Given], Awaitable[Reply]]:
    """For an answer that only blocks, and never waits."""

    async def threaded(caller: Caller, given: Given) -> Reply:
        result = await caller.blocking(answer, caller, given)
        return Reply(result) if isinstance(result, str) else result

    return threaded


def _flatten(schema: Json, definitions: Json) -> Json:
    """Some providers reject `$ref` and `anyOf`. Descriptions state defaults and bounds, since Codex strips them."""
    if "$ref" in schema:
        schema = definitions[schema["$ref"].rpartition("/")[2]]
    if "anyOf" in schema:
        schema = schema["anyOf"][0] | schema
    flat = {key: schema[key] for key in ("type", "enum", "required") if key in schema}
    if "description" in schema:
        flat["description"] = " ".join(schema["description"].split())
    if "items" in schema:
        flat["items"] = _flatten(schema["items"], definitions)
    if "properties" in schema:
        flat["properties"] = {name: _flatten(each, definitions) for name, each in schema["properties"].items()}
    return flat
