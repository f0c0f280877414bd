"""Each reader of untrusted bytes, with samples to start from. A target raises only if it has found a fault."""

import io
import json
import shutil
import tempfile
from collections.abc import Callable
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import anyio

from coral_mcp import locations
from coral_mcp.agents import formats
from coral_mcp.agents.acp_driver import MessageHandler
from coral_mcp.agents.brands import Brand
from coral_mcp.agents.population import parse_agents
from coral_mcp.agents.relay import Relay
from coral_mcp.agents.transcript import Transcript
from coral_mcp.errors import CoralError, Refused
from coral_mcp.gateway import faults, replies, requests
from coral_mcp.gateway.exchange import Rejection
from coral_mcp.gateway.faults import Phrases
from coral_mcp.grading import outcome
from coral_mcp.grading.candidate import Candidate, CandidateFailed
from coral_mcp.grading.guest import Guest
from coral_mcp.guest import values
from coral_mcp.guest.frames import PREFIX, pack
from coral_mcp.sandbox.channel import BadFrame, Channel, ChannelClosed
from coral_mcp.sandbox.protocol import FreezerClient
from coral_mcp.task.load import load_task
from coral_mcp.task.spec import TaskSpec
from coral_mcp.task.streams.load import load_stream
from coral_mcp.task.yaml_file import YamlFile
from coral_mcp.workspace import paths
from coral_mcp.workspace.ignore import IgnorePatterns
from tests.support import foreign
from tests.support.runs import write_files

SAMPLES = Path(__file__).with_name("samples")
SPEC = TaskSpec(name="toy", description="A toy.", direction="maximize")


@dataclass(frozen=True)
class Target:
    read: Callable[[bytes], None]
    samples: list[bytes]


def samples(name):
    """They stand in a file, with a line of three dashes between them."""
    return (SAMPLES / f"{name}.txt").read_bytes().removesuffix(b"\n").split(b"\n---\n")


def storable(*things):
    """What goes on to the database or a client must be plain JSON in UTF-8."""
    json.dumps(things, ensure_ascii=False, allow_nan=False).encode()


def as_text(data):
    try:
        return data.decode(errors="surrogatepass")
    except UnicodeDecodeError:
        return data.decode(errors="replace")


def framed(data):
    """Each line is a header, a tab and a payload. Lengths that are right let a mutation get past the framing."""
    parts = (line.partition(b"\t") for line in data.split(b"\n"))
    return b"".join(PREFIX.pack(len(header), len(payload)) + header + payload for header, _, payload in parts)


class Said(anyio.abc.ByteReceiveStream):
    def __init__(self, data):
        self._data = io.BytesIO(data)

    async def receive(self, max_bytes=65536):
        if data := self._data.read(min(max_bytes, 4096)):
            return data
        raise anyio.EndOfStream

    async def aclose(self):
        pass


def sandbox_that_says(data):
    async def nothing(*_):
        return 0

    streams = {"stdin": SimpleNamespace(send=nothing), "stdout": Said(data), "stderr": Said(b"")}
    limits = {"monitor_limits": lambda: None, "exceeded_limit": lambda: None}
    return SimpleNamespace(**streams, **limits, wait=nothing, freezer=FreezerClient(nothing, nothing))


async def channel(data):
    frames = Channel(sandbox_that_says(data), 1000)
    with suppress(ChannelClosed, BadFrame):
        while True:
            header, payload = await frames.receive()
            assert isinstance(header, dict)
            assert len(payload) <= 1000


async def relay(data):
    async def echo(stream):
        with suppress(anyio.EndOfStream, anyio.BrokenResourceError):
            async for each in stream:
                await stream.send(each)

    async def on_line(stream, line):
        storable(stream, line)

    sandbox = sandbox_that_says(pack({"type": "ready", "ports": [1], "scratch": "/tmp"}))
    first, rest, started = sandbox.stdout, Said(framed(data)), anyio.Event()

    async def receive(max_bytes=65536):
        with suppress(anyio.EndOfStream):
            return await first.receive()
        await started.wait()
        await anyio.lowlevel.checkpoint()
        return await rest.receive(40)

    async def send(_):
        started.set()

    sandbox.stdout, sandbox.stdin = SimpleNamespace(receive=receive), SimpleNamespace(send=send)
    async with Relay.over(sandbox, [echo]) as carried:
        while (code := await carried.run({}, on_line)) is not None:
            assert 0 <= code < 256


async def candidate(data):
    for has_input in (False, True):
        guest = Guest(1000)
        guest.attach(sandbox_that_says(framed(data)))
        await guest.collect_output()
        asked = Candidate(guest, SPEC)
        try:
            result, _ = await asked.run(["true"], b"", None, has_input)
            storable(result)
            await asked.call("solution:run", b"", has_input)
        except CandidateFailed as failure:
            storable(str(failure))
        except outcome.GradingAborted:
            pass


def value(data):
    document, _, buffers = data.partition(b"\t")
    for each in (data, PREFIX.pack(len(document), len(buffers)) + document + buffers):
        with suppress(ValueError):
            values.decode(each)


def verdict(data):
    found = outcome.from_verdict(data, had_data=True)
    assert (found.score is None) != (found.failure is None)
    storable(found.score, found.feedback, found.metrics, found.private, found.picture)


def events(data):
    transcript = Transcript(Path(), "token")
    for parse in formats.PARSERS.values():
        for entry in parse(data.decode(errors="replace")):
            storable(json.loads(transcript._line(entry)))
            faults.diagnose(entry.status, entry.text, Phrases())


def acp(data):
    entries = []
    messages = MessageHandler(SimpleNamespace(record=entries.extend))
    messages.prompted = True
    for line in data.decode(errors="replace").split("\n"):
        json.dumps(messages.read(line))
    messages.record()
    for entry in entries:
        storable(json.loads(Transcript(Path(), "token")._line(entry)))


def model_reply(data):
    for api in ("messages", "responses", "chat", "gemini"):
        for whole in (data, b"data: " + data.replace(b"\n", b"\n\ndata: ")):
            parser = replies.ReplyParser(api)
            parser.feed(whole[:20])
            parser.feed(whole[20:])
            parser.end()
            assert not parser.usage or all(0 <= each < 2**62 for each in vars(parser.usage.tokens).values())


def model_request(data):
    for wire, target in (
        ("anthropic", "/v1/messages"),
        ("openai", "/responses"),
        ("openai", "/chat/completions"),
        ("gemini", "/models/m:generateContent"),
        ("gemini", data[:200].decode("ascii", errors="ignore")),
    ):
        with suppress(Rejection):
            assert requests.read_request(wire, target, data, web=False).output_limit > 0


def path(data):
    written = as_text(data)
    paths.stays_inside("a/link", written)
    with suppress(Refused):
        clean = paths.clean_path(written)
        assert paths.clean_path(clean) == clean
        assert not {"", ".", "..", ".git"} & set(clean.lower().split("/"))
        storable(clean)


def patterns(data):
    rules = IgnorePatterns(data.decode(errors="replace"))
    for each in ("a", "build/", "src/a/b/main.py", "a" * 200, "/".join("a" * 40)):
        rules.ignores(each)


def file(name, beside, read, data):
    with folder_with(beside | {name: data}) as folder, suppress(CoralError):
        read(folder / name)


@contextmanager
def folder_with(files):
    folder = Path(tempfile.mkdtemp())
    try:
        yield write_files(folder, files)
    finally:
        shutil.rmtree(folder)


def task(file):
    spec = load_task(str(file.parent)).spec
    TaskSpec.model_validate_json(spec.model_dump_json())  # As a run stores it.


def bundled(folder, pattern):
    return [each.read_bytes() for each in sorted(locations.bundled(folder).glob(pattern))]


OWN = {"seed/solution.py": "", "grader/grade.py": ""}
CORAL = {"seed/program.py": "", "eval/grader.py": "", "grader/src/toy/grader.py": ""}
OPENEVOLVE = {"initial_program.py": "", "evaluator.py": foreign.EVALUATOR}
SHINKA = {"initial.py": "", "evaluate.py": foreign.SHINKA_SCRIPT}
A_TASK = {f"toy/{name}": content for name, content in (OWN | {"task.yaml": samples("task")[0]}).items()}
PACKAGED = CORAL | {"task.yaml": samples("coral")[1]}
TARGETS = {
    "channel": Target(partial(anyio.run, channel), [framed(each) for each in samples("relay")]),
    "relay": Target(partial(anyio.run, relay), samples("relay")),
    "candidate": Target(partial(anyio.run, candidate), samples("candidate")),
    "value": Target(value, samples("value")),
    "verdict": Target(verdict, samples("verdict")),
    "events": Target(events, samples("events")),
    "acp": Target(acp, samples("acp")),
    "model_reply": Target(model_reply, samples("model_reply")),
    "model_request": Target(model_request, samples("model_request")),
    "path": Target(path, [b"src/./main.py", b"../a/.GIT/b", b"/etc//passwd"]),
    "patterns": Target(patterns, [b"*.py[cod]\n!keep\\ \n/build/\n**/a/**\n[^a-z]?\\#\n[[:alpha:]]*a*a*b"]),
    "task": Target(partial(file, "task.yaml", OWN, task), samples("task")),
    "coral": Target(partial(file, "task.yaml", CORAL, task), samples("coral")),
    "project": Target(partial(file, "grader/pyproject.toml", PACKAGED, lambda at: task(at.parent)), samples("project")),
    "openevolve": Target(partial(file, "config.yaml", OPENEVOLVE, task), samples("configs")),
    "shinka": Target(partial(file, "shinka.yaml", SHINKA, task), samples("configs")),
    "population": Target(partial(file, "agents.yaml", {}, lambda at: parse_agents(str(at))), samples("population")),
    "brand": Target(
        partial(file, "brand.yaml", {}, lambda at: YamlFile(at).as_model(Brand)), bundled("agent_configs", "[ct]*.yaml")
    ),
    **{
        f"stream_{kind}": Target(
            partial(file, f"stream.{kind}", A_TASK, lambda at: load_stream(str(at))), samples(f"stream_{kind}")
        )
        for kind in ("jsonl", "yaml", "txt")
    },
}
