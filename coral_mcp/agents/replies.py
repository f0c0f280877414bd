"""Follows the model replies of one turn, and sets aside the side requests that CLIs send to other models."""

from coral_mcp.agents.faults import Fault, ModelReply, Phrases, fault_of


class Replies:
    def __init__(self, model: str | None, phrases: Phrases) -> None:
        self.fault: Fault | None = None
        """What the agent's own model last failed with, if it has not answered since."""
        self.failures = 0
        """Of its own model, in a row."""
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
            if self._is_named(model) or not self._is_named(self._failed):
                self.fault, self.failures = None, 0
        elif not self._is_aside(model):
            self.fault = fault_of(reply, self._phrases)
            self._failed = model
            self.failures += 1

    def _is_named(self, model: str) -> bool:
        """The operator may have given an alias, such as `opus`."""
        return bool(self._model) and self._model in model

    def _is_aside(self, model: str) -> bool:
        if self._is_named(model):
            return False
        if any(map(self._is_named, self._answered)) or (self.fault and self._is_named(self._failed)):
            return True
        return self.answered and model not in self._answered
