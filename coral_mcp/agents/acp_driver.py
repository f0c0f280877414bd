"""Runs a turn as a client of the Agent Client Protocol, version 1: one process, one session, one prompt."""

import asyncio
import json
import signal
from collections.abc import Sequence
from typing import Any, cast

import anyio
from acp import PROTOCOL_VERSION, Client, RequestError, schema
from acp.client import ClientSideConnection
from pydantic import ValidationError

from coral_mcp import __version__, text
from coral_mcp.agents.acp_messages import Message, MessageHandler
from coral_mcp.agents.brands import Brand
from coral_mcp.agents.monitor import TurnMonitor
from coral_mcp.agents.relay import Relay
from coral_mcp.agents.status import ExitReason, Timing
from coral_mcp.agents.transcript import TranscriptEntry
from coral_mcp.concurrency import in_thread, task_group
from coral_mcp.guest.relay import Launch

STOP_SECONDS = 2.0
"""How long a cancelled prompt gets to end when the sandbox is about to close."""
REPLAY_GAP_SECONDS = 0.5
REPLAY_SECONDS = 60.0
MAX_SESSION_ID = 1000
_AUTH_REQUIRED = RequestError.auth_required().code
_HTTP_STATUS = {_AUTH_REQUIRED: 401, RequestError.quota_exceeded().code: 429, RequestError.overloaded().code: 503}
McpServer = schema.HttpMcpServer | schema.SseMcpServer | schema.AcpMcpServer | schema.McpServerStdio
ConfigOption = schema.SessionConfigOptionSelect | schema.SessionConfigOptionBoolean


class _Transport:
    """Connects the library's JSON-RPC connection to the relay."""

    def __init__(self, relay: Relay) -> None:
        self._relay = relay
        self._responses: asyncio.Queue[Message | None] = asyncio.Queue()
        self._awaited: set[int] = set()

    async def send(self, message: Message) -> None:
        if "method" in message and "id" in message:
            self._awaited.add(message["id"])
        await self._relay.write(json.dumps(message).encode() + b"\n")

    async def receive(self) -> Message | None:
        return await self._responses.get()

    async def close(self) -> None:
        self._responses.put_nowait(None)

    def deliver(self, response: Message) -> None:
        if response["id"] in self._awaited:
            self._awaited.remove(response["id"])
            self._responses.put_nowait({key: response[key] for key in ("id", "result", "error") if key in response})


class AcpDriver:
    def __init__(
        self, brand: Brand, relay: Relay, monitor: TurnMonitor, prompt: str, conversation: str | None, timing: Timing
    ) -> None:
        self._timing = timing
        self.exit_reason: ExitReason | None = None
        self._brand = brand
        self._relay = relay
        self._monitor = monitor
        self._prompt = prompt
        self._session = conversation or ""
        self._messages = MessageHandler(monitor)
        self._transport = _Transport(relay)
        self._started, self._exited, self._done = anyio.Event(), anyio.Event(), anyio.Event()
        self._final_entry: TranscriptEntry | None = None
        self._completed = False
        self._exit_code: int | None = None

    async def run(self, launch: Launch) -> int | None:
        # `MessageHandler` answers the agent, so the connection needs no client.
        self._agent = ClientSideConnection(cast(Client, object()), self._transport)
        # Shielded, so that the prompt can still be cancelled properly after this task is cancelled.
        scopes = (anyio.CancelScope(shield=True), anyio.CancelScope(shield=True))
        try:
            async with task_group() as tasks:
                tasks.start_soon(self._run_process, launch, scopes[0])
                tasks.start_soon(self._converse, launch, scopes[1])
                try:
                    await self._done.wait()
                    await self._end_process()
                finally:
                    with anyio.CancelScope(shield=True):
                        await self._cancel(STOP_SECONDS)
                    for scope in scopes:
                        scope.cancel()
        finally:
            with anyio.CancelScope(shield=True):
                await self._agent.close()
                await in_thread(self._messages.record, *filter(None, [self._final_entry]))
        if self._relay.lost:
            return None
        return 0 if self._completed else self._exit_code or 1

    async def interrupt(self) -> None:
        await self._cancel(self._timing.acp_cancel)
        self._done.set()

    async def _cancel(self, seconds: float) -> None:
        if self._done.is_set() or self._messages.cancelled:
            return
        self._messages.cancelled = True
        self._relay.disconnect()
        if self._messages.prompted and not self._exited.is_set():
            with anyio.move_on_after(seconds):
                await self._agent.cancel(self._session)
                await self._done.wait()

    async def _run_process(self, launch: Launch, scope: anyio.CancelScope) -> None:
        with scope:
            code = await self._relay.run(launch, self._on_line, on_start=self._started.set)
            self._exit_code = None if self._done.is_set() else code
            self._started.set()
            self._exited.set()
            await self._transport.close()

    async def _end_process(self) -> None:
        self._relay.disconnect()
        with anyio.move_on_after(self._timing.acp_exit):
            await self._relay.close_input()
            await self._exited.wait()
        await self._relay.interrupt(signal.Signals[self._brand.interrupt])

    async def _on_line(self, stream: str, line: str) -> None:
        if stream != "stdout" or not line.strip():
            await self._monitor.on_line("stderr", line)
            return
        self._monitor.touch()
        response, answer = await in_thread(self._messages.read, line)
        if response:
            self._transport.deliver(response)
        if answer:
            await self._transport.send(answer)

    async def _converse(self, launch: Launch, scope: anyio.CancelScope) -> None:
        with scope:
            await self._started.wait()
            try:
                if (agent := await self._initialize()) and await self._open_session(agent, launch):
                    await self._send_prompt()
            except RequestError as error:
                self._fail(_describe(error), _http_status(error))
            except ValidationError as error:
                self._fail(f"Its {error.title} does not follow the Agent Client Protocol: {error.errors()[0]['msg']}.")
            except ConnectionError:
                pass  # The agent exited. Its exit code and last output say why.
            self._done.set()

    def _fail(self, problem: str, status: int | None = None) -> None:
        if not self._messages.cancelled:  # Agents often report a cancellation as an error.
            self._final_entry = TranscriptEntry("error", problem, status=status)

    async def _initialize(self) -> schema.InitializeResponse | None:
        client = schema.Implementation(name="coral-mcp", version=__version__)
        files = schema.FileSystemCapabilities(read_text_file=False, write_text_file=False)
        with anyio.move_on_after(self._timing.acp_initialize) as waited:
            offered = schema.ClientCapabilities(fs=files, terminal=False)
            agent = await self._agent.initialize(PROTOCOL_VERSION, offered, client)
        if waited.cancelled_caught:
            silence = f"gave no answer to 'initialize' in {text.duration(self._timing.acp_initialize)}"
            self.exit_reason = ExitReason(
                "failed", f"{silence}. Its brand's 'arguments' must start it as an ACP agent."
            )
        elif agent.protocol_version != PROTOCOL_VERSION:
            versions = f"speaks version {agent.protocol_version} of the Agent Client Protocol, not {PROTOCOL_VERSION}"
            self.exit_reason = ExitReason(
                "needs_operator", f"{versions}. Install a version of it that speaks {PROTOCOL_VERSION}."
            )
        elif (method := self._brand.auth_method) and method not in _auth_methods(agent):
            self.exit_reason = _login_refusal(f"has no authentication method '{method}'", agent)
        return None if self.exit_reason else agent

    async def _open_session(self, agent: schema.InitializeResponse, launch: Launch) -> bool:
        capabilities = agent.agent_capabilities or schema.AgentCapabilities()
        resumes = bool(capabilities.session_capabilities and capabilities.session_capabilities.resume)
        servers, cwd, earlier = [self._mcp_server(capabilities, launch["env"])], launch["cwd"], self._session
        if earlier and not (resumes or capabilities.load_session):
            self._monitor.conversation_lost = True
            return False
        if self._brand.auth_method:
            await self._agent.authenticate(self._brand.auth_method)
        try:
            options = await self._start_session(cwd, servers, resumes)
        except RequestError as error:
            if error.code == _AUTH_REQUIRED:
                self.exit_reason = _login_refusal(
                    f"asks to be logged in ({text.one_line(_describe(error), 200)})", agent
                )
            # A refused key, a rate limit or an outage says nothing about the session.
            self._monitor.conversation_lost = bool(earlier) and _http_status(error) not in _HTTP_STATUS.values()
            raise
        if setting := _model_setting(options or (), self._monitor.model):
            await self._agent.set_config_option(setting, self._session, self._monitor.model)
        # Kept last, since a session that is resumed gets no brief. Without one, every turn starts with the recap.
        if resumes or capabilities.load_session:
            await in_thread(self._keep_session)
        return True

    def _keep_session(self) -> None:
        if 0 < len(self._session) <= MAX_SESSION_ID and self._session.isprintable():
            self._monitor.keep_conversation(self._session)
            self._monitor.record([TranscriptEntry("conversation", self._session)])

    async def _start_session(self, cwd: str, servers: list[McpServer], resumes: bool) -> Sequence[ConfigOption] | None:
        if not self._session:
            new = await self._agent.new_session(cwd, mcp_servers=servers)
            self._session = new.session_id
            return new.config_options
        if resumes:
            return (await self._agent.resume_session(self._session, cwd, mcp_servers=servers)).config_options
        loaded = await self._agent.load_session(cwd, self._session, servers)
        # The replay must come before the response, but Gemini CLI's goes on after it.
        with anyio.move_on_after(REPLAY_SECONDS):
            seen = None
            while seen != self._messages.last_update:
                seen = self._messages.last_update
                await anyio.sleep(REPLAY_GAP_SECONDS)
        return loaded.config_options

    def _mcp_server(self, capabilities: schema.AgentCapabilities, env: dict[str, str]) -> McpServer:
        if capabilities.mcp_capabilities and capabilities.mcp_capabilities.http:
            token = schema.HttpHeader(name="Authorization", value=f"Bearer {env['CORAL_TOKEN']}")
            return schema.HttpMcpServer(type="http", name="coral", url=env["CORAL_URL"], headers=[token])
        command, *arguments = self._relay.guest_command
        variables = [schema.EnvVariable(name=name, value=env[name]) for name in ("CORAL_URL", "CORAL_TOKEN")]
        return schema.McpServerStdio(name="coral", command=command, args=[*arguments, "mcp_bridge"], env=variables)

    async def _send_prompt(self) -> None:
        if self._messages.cancelled:
            return
        self._messages.prompted = True
        # A brief begins with a path, which agents take for a slash command. Gemini CLI then drops it on resuming.
        opening = "" if self._prompt[:1].isalnum() else "From the run:\n\n"
        prompt = schema.TextContentBlock(type="text", text=opening + self._prompt)
        reason = (await self._agent.prompt(self._session, [prompt])).stop_reason
        await in_thread(self._messages.record)
        if reason == "refusal":
            self._fail("The model refused to continue.")
        elif reason == "max_tokens" and not (self._monitor.prompt_read or self._monitor.replies.answered):
            self.exit_reason = ExitReason("failed", "its context is full (max_tokens)", new_conversation=True)
        else:
            self._completed = True
            if reason != "end_turn" and not self._messages.cancelled:
                self._final_entry = TranscriptEntry("status", f"The agent stopped its turn: {reason}.")


def _http_status(error: RequestError) -> int | None:
    """Some agents pass on their model's HTTP status as the code."""
    return error.code if 400 <= error.code < 600 else _HTTP_STATUS.get(error.code)


def _describe(error: RequestError) -> str:
    """The message is often just the name of the code, with the cause in the data."""
    data: Any = error.data
    details = data.get("details", data) if isinstance(data, dict) else data
    return text.cut(f"{error}: {details}" if details else str(error), 4000)


def _auth_methods(agent: schema.InitializeResponse) -> list[str]:
    """The methods that need no terminal. They have no `type`, which the library mistakes for `terminal`."""
    return [each.id for each in agent.auth_methods or () if "type" not in each.model_fields_set]


def _login_refusal(problem: str, agent: schema.InitializeResponse) -> ExitReason:
    """No method is guessed, since one may open a browser or bill another account."""
    fix = "Give it its key through 'credential' and 'env' in its brand file"
    if methods := text.one_line(", ".join(_auth_methods(agent)), 200):
        fix += f", and set 'auth_method' there to the one that uses a key: {methods}"
    return ExitReason("needs_operator", f"{problem}. {fix}.")


def _model_setting(options: Sequence[ConfigOption], model: str) -> str | None:
    """The session's option that would switch it to the model, if it lists that model and uses another."""
    for option in options:
        if isinstance(option, schema.SessionConfigOptionSelect) and option.category == "model":
            values = [each.value for group in option.options for each in getattr(group, "options", [group])]
            if model in values and model != option.current_value:
                return option.id
    return None
