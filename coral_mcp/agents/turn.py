"""One start of a CLI, up to its exit: records what it prints, and keeps what the supervisor needs to know."""

import re
import time

import anyio
from anyio import to_thread

from coral_mcp import text
from coral_mcp.agents.brands import Brand
from coral_mcp.agents.formats import PARSERS
from coral_mcp.agents.transcript import Entry, Transcript
from coral_mcp.store.notices import Notice
from coral_mcp.store.store import Store

# It becomes an argument of the next launch.
_CONVERSATION = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}")


class Turn:
    def __init__(self, store: Store, name: str, brand: Brand, transcript: Transcript) -> None:
        self.began = time.time()
        self.notices: list[Notice] = []
        """Those that its prompt carries."""
        self.listening = anyio.Event()
        self.acted = brand.events == "plain"
        """It used a tool, or its output would not show that."""
        self.interrupted = False
        self.last_words = ""
        self._store = store
        self._name = name
        self._brand = brand
        self._transcript = transcript
        self._heard = False
        """The prompt has reached the CLI's conversation."""
        self._conversation_lost = False
        self._warned = False

    async def on_line(self, stream: str, line: str) -> None:
        if line.strip():
            await to_thread.run_sync(self._record, stream, line)
        if self._heard:
            self.listening.set()

    def close(self) -> None:
        """Blocks. Notices that never reached the CLI wait again, and a lost conversation makes way for a new one."""
        for notice in () if self._heard else self.notices:
            self._store.notices.put_back(self._name, notice)
        if self._conversation_lost:
            self._store.agents.update(self._name, conversation=None)

    def _record(self, stream: str, line: str) -> None:
        entries = PARSERS[self._brand.events](line) if stream == "stdout" else [Entry("stderr", line)]
        self._transcript.add(entries)
        for entry in entries:
            self._notice(entry)

    def _notice(self, entry: Entry) -> None:
        if entry.kind == "conversation" and not self._heard and _CONVERSATION.fullmatch(entry.text):
            self._store.agents.update(self._name, conversation=entry.text)
        self._heard |= entry.kind in ("conversation", "text")
        self.acted |= entry.kind == "tool_call"
        if entry.kind in ("text", "error", "stderr"):
            self.last_words = text.one_line(entry.text[:2000], 300)
        if (sign := self._brand.lost_conversation) and not self._heard:
            self._conversation_lost |= sign in entry.text
        if entry.kind == "error" and not (self._warned or self.interrupted or self._conversation_lost):
            self._warned = True  # Once, since a CLI retries for minutes and an agent could flood the log.
            self._store.events.add("warning", self.last_words, self._name)
