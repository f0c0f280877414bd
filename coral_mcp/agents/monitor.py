"""Follows one turn: records the CLI's output in the transcript, and tracks how its model requests went."""

import re
import time
from collections.abc import Callable

from coral_mcp import text
from coral_mcp.agents.brands import Brand
from coral_mcp.agents.context import AgentInbox
from coral_mcp.agents.formats import PARSERS
from coral_mcp.agents.status import AgentStatus
from coral_mcp.agents.transcript import TranscriptEntry
from coral_mcp.concurrency import in_thread
from coral_mcp.gateway.faults import Fault, ModelReply, Phrases, diagnose, fault_of
from coral_mcp.gateway.meter import ReportedUsage
from coral_mcp.store.agents import Agent
from coral_mcp.store.store import Store

# A conversation's id becomes an argument of the next launch, so its form is checked.
_CONVERSATION = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")
_LAST_LINES = 20
"""Plain output mixes a model's words with the CLI's errors, so only its end can say why the CLI exited."""


class ReplyTracker:
    """Ignores failures of side requests, such as for a title, which CLIs send to other models than the agent's."""

    def __init__(self, model: str | None, phrases: Phrases) -> None:
        self.fault: Fault | None = None
        """What the agent's own model last failed with, if it has not answered since."""
        self.failures = 0
        """Consecutive failures of its own model."""
        self.seen = False
        self.context_tokens = 0
        self._model = (model or "").rpartition("/")[2].lower()
        self._phrases = phrases
        self._answered: set[str] = set()
        self._failed = ""

    @property
    def answered(self) -> bool:
        return bool(self._answered)

    def add(self, reply: ModelReply) -> None:
        self.seen = True
        model = reply.model.lower()
        if reply.status < 400:
            self._answered.add(model)
            self.context_tokens = max(self.context_tokens, reply.context_tokens or 0)
            if self._is_own_model(model) or not self._is_own_model(self._failed):
                self.fault, self.failures = None, 0
        elif not self._is_side_request(model):
            self.fault = fault_of(reply, self._phrases)
            self._failed = model
            self.failures += 1

    def _is_own_model(self, model: str) -> bool:
        """The operator may have given an alias, such as `opus`."""
        return bool(self._model) and self._model in model

    def _is_side_request(self, model: str) -> bool:
        if self._is_own_model(model):
            return False
        if any(map(self._is_own_model, self._answered)) or (self.fault and self._is_own_model(self._failed)):
            return True
        return self.answered and model not in self._answered


class TurnMonitor:
    def __init__(
        self,
        store: Store,
        inbox: AgentInbox,
        agent: Agent,
        brand: Brand,
        status: AgentStatus,
        on_usage: Callable[[ReportedUsage], None],
    ) -> None:
        self.topic = f"turn:{agent.name}"
        """Announced at each model reply, when the prompt has been read, and when the model is done."""
        self.started = self.last_activity = time.time()
        self.model = agent.model or brand.default_model or ""
        self.replies = ReplyTracker(agent.model, brand.phrases)
        self.prompt_read = False
        """The model has answered, so it has read the prompt."""
        self.used_tools = brand.plain_output
        """It used a tool, or its output would not show that."""
        self.model_done = False
        """The CLI has said that the model ended its turn."""
        self.interrupted = False
        self.conversation_lost = False
        self.last_output = ""
        self._store = store
        self._inbox = inbox
        self._name = agent.name
        self._brand = brand
        self._status = status
        self._conversation = ""
        self._printed_fault: Fault | None = None
        self._lines_since_fault = 0
        self._ended_in_error = False
        self._warned = False
        self._on_usage = on_usage

    @property
    def model_answered(self) -> bool:
        """By the gateway's records, or by the CLI's output if its requests do not pass the gateway."""
        return self.replies.answered or (self.used_tools and self.prompt_read and not self.replies.seen)

    async def on_line(self, stream: str, line: str) -> None:
        self.touch()
        if line.strip():
            await in_thread(self._record_line, stream, line)

    def touch(self) -> None:
        self.last_activity = time.time()

    def on_reply(self, reply: ModelReply) -> None:
        self.last_activity = time.time()
        self.replies.add(reply)
        if reply.status < 400:
            self._printed_fault = None
        self._store.changes.announce([self.topic])

    def fault(self, code: int | None) -> Fault | None:
        """Why the model failed, if it did. The gateway's view comes first, since an agent can print anything."""
        # Some CLIs mistake a truncated reply for a complete one, and exit with code 0.
        return self.replies.fault or (self._printed_fault if code != 0 or self._ended_in_error else None)

    def confirm_prompt(self) -> None:
        """Blocks. Without this, the prompt's notices would be delivered again in the next turn."""
        if not self.prompt_read:
            self.prompt_read = True
            self._inbox.confirm_prompt()
            self._store.changes.announce([self.topic])

    def warn(self, warning: str) -> None:
        """Record at most one warning in a turn, since a CLI retries for minutes and could flood the log. Blocks."""
        if not self._warned:
            self._warned = True
            self._store.events.add("warning", warning, self._name)

    def keep_conversation(self, conversation: str) -> None:
        """Store the turn's first conversation id, which is the one to resume. Blocks."""
        if not self._conversation:
            self._conversation = conversation
            self._status.keep_conversation(conversation)

    def _record_line(self, stream: str, line: str) -> None:
        self.record(PARSERS[self._brand.events](line) if stream == "stdout" else [TranscriptEntry("stderr", line)])

    def record(self, entries: list[TranscriptEntry]) -> None:
        self._status.transcript.add(entries)
        for entry in entries:
            self._follow(entry)
            self._check_for_errors(entry)

    def _follow(self, entry: TranscriptEntry) -> None:
        if entry.kind == "conversation" and _CONVERSATION.fullmatch(entry.text):
            self.keep_conversation(entry.text)
        if entry.usage:
            self._on_usage(entry.usage)
        if entry.ends_turn and self.prompt_read:
            self.model_done = True
            self._store.changes.announce([self.topic])
        elif entry.kind in ("text", "thinking", "tool_call"):
            self.model_done = False
        if entry.kind == "tool_call":
            self.used_tools, self._printed_fault = True, None
        # Some CLIs print a failed request as if the model had said it.
        if entry.kind == "tool_call" or (entry.kind in ("text", "thinking") and not self.replies.fault):
            self._ended_in_error = False
            self.confirm_prompt()

    def _check_for_errors(self, entry: TranscriptEntry) -> None:
        if entry.kind not in ("text", "error", "stderr"):
            return
        output = self._status.transcript.redact(entry.text)
        self.last_output = text.one_line(output[:2000], 300)
        if (phrase := self._brand.lost_conversation) and not (self._conversation or self.replies.answered):
            self.conversation_lost |= phrase in entry.text
        if self._brand.takes_prompts and (entry.kind != "text" or self._brand.plain_output):
            self._note_fault(diagnose(entry.status, output, self._brand.phrases))
        if entry.kind == "error":
            self._ended_in_error = True
            if not (self.interrupted or self.conversation_lost):
                self.warn(self.last_output)

    def _note_fault(self, fault: Fault | None) -> None:
        self._lines_since_fault = 0 if fault else self._lines_since_fault + 1
        if fault or (self._brand.plain_output and self._lines_since_fault >= _LAST_LINES):
            self._printed_fault = fault
