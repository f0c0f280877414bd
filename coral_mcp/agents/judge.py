"""Puts a grader's questions to the task's judge, from the host, so that the key enters no sandbox."""

from contextlib import suppress
from dataclasses import dataclass, field

import anyio
import httpx2

from coral_mcp import locations, text
from coral_mcp.agents import judge_requests
from coral_mcp.agents.choices import choices_of
from coral_mcp.agents.credentials import Credential
from coral_mcp.agents.discovery import NoCredential, find_credential
from coral_mcp.agents.exchange import Headers, Rejection
from coral_mcp.agents.faults import Fault, ModelReply, fault_of, own_failure, quote
from coral_mcp.agents.host_settings import HostSettings
from coral_mcp.agents.meter import Meter
from coral_mcp.agents.model_client import ModelClient, Request
from coral_mcp.agents.prices import how_to_price
from coral_mcp.agents.providers import Access, WrittenProvider
from coral_mcp.agents.traffic import Traffic
from coral_mcp.concurrency import in_thread
from coral_mcp.errors import CoralError
from coral_mcp.store.store import Store
from coral_mcp.task.spec import JudgeSpec
from coral_mcp.task.yaml_file import YamlFile

RETRY_PAUSES = (2.0, 10.0, 30.0)
"""Unlike an agent, a grading does not wait without end: it holds up the attempts behind it."""
_LONGEST_PAUSE = 120
# A task names neither the address nor the variable, or one from a stranger could send any secret anywhere.
_BRANDS = {"anthropic": "claude-code", "openai": "codex"}
_OPENAI = (
    WrittenProvider(use="openai", key_optional=True),
    WrittenProvider(use="azure", when="{{ env.AZURE_OPENAI_ENDPOINT }}"),
    WrittenProvider(use="openrouter"),
)
_OTHER_MODEL = "name another model in grader.judge.model of task.yaml, which 'coral-mcp regrade' brings into a run"
_FIXES = {
    "key": "Correct the key, or give the judge its own in CORAL_JUDGE_API_KEY.",
    "credit": "Add credit.",
    "quota": f"Turn on billing for the key, or {_OTHER_MODEL}.",
    "model": f"Check the address, and {_OTHER_MODEL}.",
}


@dataclass
class _Body:
    data: bytearray = field(default_factory=bytearray)

    async def begin(self, status: int, headers: Headers) -> None:
        pass

    async def write(self, data: bytes) -> None:
        self.data += data


@dataclass(frozen=True)
class Judge:
    store: Store
    spec: JudgeSpec
    credential: Credential
    meter: Meter

    @property
    def model(self) -> str:
        return judge_requests.model_at(self.credential, self.spec.model)

    @property
    def banner(self) -> str:
        return f"The judge is {self.model}, using {self.credential.account}"

    async def ask(self, system: str, prompt: str, *, retry: bool = True) -> str:
        """Raises `CoralError` once trying again is of no more use."""
        request = judge_requests.question(self.credential, self.spec, system, prompt)
        pauses = iter(RETRY_PAUSES if retry else ())
        async with await in_thread(self.credential.client) as http:
            while isinstance(result := await self._ask_once(http, request), ModelReply):
                fault = fault_of(result)
                if not (fault and fault.kind in ("limit", "outage")) or (pause := next(pauses, None)) is None:
                    raise CoralError(await in_thread(self._give_up, result, fault))
                await anyio.sleep(max(pause, min(fault.wait or 0, _LONGEST_PAUSE)))
        return result

    async def _ask_once(self, http: httpx2.AsyncClient, request: Request) -> str | ModelReply:
        """The answer, or else the failure."""
        traffic, body, replies = Traffic(), _Body(), list[ModelReply]()
        try:
            with traffic.listening(replies.append), anyio.fail_after(self.spec.timeout):
                await ModelClient(self.credential, http, traffic, self.meter).send(request, body)
        except TimeoutError:
            return own_failure(408, f"no answer within {text.duration(self.spec.timeout)} (grader.judge.timeout)")
        except Rejection as rejection:
            return own_failure(rejection.status, str(rejection))
        if replies[-1].status >= 300:
            return replies[-1]
        reply = self.credential.redact(bytes(body.data))
        if (answer := judge_requests.answer_in(reply)) is None:
            return own_failure(502, f"its reply holds no answer: {reply[:300].decode(errors='replace')}")
        return answer

    def _give_up(self, reply: ModelReply, fault: Fault | None) -> str:
        """Blocks. Agents are not left to work for gradings that cannot succeed."""
        fix = _FIXES.get(fault.kind, "") if fault else ""
        message = f"{self.banner}. It failed with status {quote(reply.status, reply.error).rstrip('.')}. {fix}".rstrip()
        # A router also answers 403 to a text that it will not pass on, which says nothing of the next one.
        if fault and fault.kind in ("model", "credit", "quota") and reply.status != 403:
            with self.store.transaction():
                if self.store.settings.state == "running":
                    self.store.settings.set_state("paused", "the judge cannot be asked")
                    self.store.events.add("warning", f"Paused. {message} 'coral-mcp resume' carries on.")
        return message


def judge_for(store: Store, spec: JudgeSpec) -> Judge:
    """Blocks. Refuses a judge that has no key, or under which the cost budget could not hold."""
    credential = _find_credential(spec)
    judge_requests.path_at(credential, spec.model)
    prices = credential.prices(choices_of(store).prices)
    meter = Meter(store, None, credential.spec.wire, prices, web=True, extra_keys=credential.spec.extra_keys)
    judge = Judge(store, spec, credential, meter)
    if store.settings.budget.max_cost is not None and not (
        prices.knows(judge.model) or prices.predecessor(judge.model)
    ):
        raise CoralError(f"--max-cost cannot hold, since the judge's price is unknown. {how_to_price(judge.model)}")
    return judge


def _find_credential(spec: JudgeSpec) -> Credential:
    """From the shell's variables, or else from the settings of the CLI that speaks the same API. Never a login."""
    file = YamlFile(locations.bundled("agent_configs") / f"{_BRANDS[spec.api]}.yaml")
    brand = file.part_as_model(Access, {key: it for key, it in file.data.items() if key in Access.model_fields}, ())
    if spec.api == "openai":
        shell = Access(providers=_OPENAI)
    else:
        clouds = [each for each in brand.providers if each.use != "anthropic"]
        providers = (*clouds, WrittenProvider(use="anthropic", key_optional=True))
        # A cloud that the settings switch on is billed in place of a key in the shell, as it is for agents.
        files = tuple(each for each in brand.settings if not each.untrusted)
        uses_cloud = HostSettings.read(files).files.keys() & {each.switch for each in clouds}
        shell = Access(providers=providers, every_provider=brand.every_provider, settings=files if uses_cloud else ())
    for access in (shell, brand):
        with suppress(NoCredential):
            if not (found := find_credential("judge", access, "key", spec.model)).subscription:
                return found
    raise CoralError(
        f"The task's judge, {spec.model}, has no key. Run 'export {spec.api.upper()}_API_KEY=...', or give it one of "
        "its own in CORAL_JUDGE_API_KEY. For an endpoint that takes no key, set CORAL_JUDGE_BASE_URL alone."
    )
