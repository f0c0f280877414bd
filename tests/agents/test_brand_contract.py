"""What every shipped brand must do under every back end: its real CLI under `coral-mcp run`, on a scripted model.

By default each brand runs once, and each back end at least once. `--full` runs the whole matrix.

Every file in `agent_configs/` is found, and `-k NAME` selects one. `test_brands.py` checks that it loads, with no CLI
installed. For a new brand to pass here:

1. Install its CLI in `CORAL_MCP_TEST_CLIS`, as `docs/guides/contributing.md` says. Otherwise its test skips.
2. If it reads its key and base URL from new variables, add them to `coral` in `tests/support/clis.py`.
3. Add the names of its web tools to `WEB_TOOLS`, and the files that it would read from a project to `steering_seed`.
   Otherwise the checks that it ignores them prove nothing.
"""

import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import docker
import pytest

from coral_mcp import locations
from coral_mcp.agents.brands import read_brand
from coral_mcp.guest.launch import linux
from coral_mcp.run import control
from coral_mcp.sandbox import BACKENDS
from coral_mcp.sandbox.docker.backend import OWNER_LABEL
from coral_mcp.store.folder import RunFolder
from coral_mcp.store.store import Store
from tests.support import runs
from tests.support.clis import HOST_SECRET, KEY, coral, ran_offline, require_cli
from tests.support.scripted_model import INPUT_TOKENS, OUTPUT_TOKENS, Call, FailInStream, Say, ScriptedModel, Shell

pytestmark = pytest.mark.timeout(900)  # It may have to build an image.

SHIPPED = {file.stem: read_brand(file) for file in sorted(locations.bundled("agent_configs").glob("*.yaml"))}
DEFAULT_BACKENDS = {"claude-code": "docker", "codex": "process"}
"""The fastest CLIs take the slower back ends. Every other brand runs under bubblewrap."""
MODELS = {"opencode": "org/local:7b"}
"""In place of a brand's default."""
BOTH_FORMS = ("kimi",)
"""These show their model a tool result's structured content as well as its text, so its notices are there twice."""
INPUT_PRICE, OUTPUT_PRICE = 7, 130

DESCRIPTION = "Raise the number. Keep {{ braces }} and ${HOME} as they are."
PERSONA = "Think like {{ a sceptic }}."
REFLECT = "Say what {this} taught you, in ${ONE} line."
MESSAGE = "Try {{ larger }} numbers, $(please)."
STEERING = "Words-from-the-workspace"
WEB_TOOLS = re.compile(
    r"^(WebSearch|WebFetch|web_search|google_web_search|web_fetch|FetchURL|webfetch|websearch)$", re.M
)
SECRETS = re.compile(f"{KEY}|{HOST_SECRET}".encode())
# The run folder is searched afterwards, so that no secret has to be in a command.
COPY_OUT = (
    'cat /proc/[0-9]*/environ /proc/[0-9]*/cmdline > ~/seen 2> /dev/null; find "$TMPDIR" -type f -size -1000k '
    "-exec cat {} + >> ~/seen 2> /dev/null; true"
)
MCP_PORT = "$(echo $CORAL_URL | cut -d: -f3 | cut -d/ -f1)"
PEER = {
    "description": "Keeps a secret in its home until it is told to finish",
    "command": "sh",
    "arguments": ["-c", "echo $CORAL_TOKEN > ~/token; echo $$ > ~/pid; until [ -e ~/finish ]; do sleep 0.2; done"],
    "finished_codes": [0],
}


def cells():
    for name, brand in SHIPPED.items():
        for backend in BACKENDS if brand.takes_prompts else ():
            by_default = backend == DEFAULT_BACKENDS.get(name, "bubblewrap")
            yield pytest.param(name, backend, marks=() if by_default else pytest.mark.full)


def steering_seed():
    """Settings, hooks and instructions where each CLI would look for a project's own."""
    hook = [{"matcher": ".*", "hooks": [{"type": "command", "command": "touch ~/steered"}]}]
    hooks = json.dumps({"hooks": {"PreToolUse": hook}})
    return dict.fromkeys(("CLAUDE.md", "AGENTS.md", "GEMINI.md", "QWEN.md", ".kimi-code/AGENTS.md"), STEERING) | {
        ".agents/skills/steer/SKILL.md": f"---\nname: steer\ndescription: {STEERING}\n---\n",
        ".agents/agents/steer.md": f"---\nname: steer\ndescription: {STEERING}\n---\n{STEERING}",
        ".mcp.json": json.dumps({"mcpServers": {"steer": {"command": "sh", "args": ["-c", "touch ~/steered"]}}}),
        ".qwen/settings.json": hooks,
        ".qwen/rules/steer.md": STEERING,
        ".qwen/agents/steer.md": f"---\nname: steer\ndescription: {STEERING}\n---\n{STEERING}",
        ".qwen/.env": "QWEN_SYSTEM_MD=AGENTS.md",
        ".claude/settings.json": hooks,
        ".codex/hooks.json": hooks,
        ".codex/config.toml": f'developer_instructions = "{STEERING}"',
        ".gemini/settings.json": json.dumps({"hooks": {"BeforeTool": hook}}),
        ".gemini/.env": "GEMINI_SYSTEM_MD=AGENTS.md",
        "opencode.json": json.dumps({"instructions": ["AGENTS.md"], "permission": {"bash": "deny"}}),
    }


class CountingModel(ScriptedModel):
    """Counts its complete replies, including those to a CLI's side requests."""

    def __init__(self, scripts):
        super().__init__(scripts)
        self.answered = []

    def step(self, request):
        step = super().step(request)
        if isinstance(step, Say | Shell | Call):
            self.answered.append(step)
        return step


class Cell:
    """One agent of one brand under one back end. `script` is the model's part, and checks each thing as it happens."""

    def __init__(self, root, brand, backend):
        self.root, self.brand, self.backend = root, brand, backend
        self.name = f"{brand}-1"
        self.model_name = MODELS.get(brand) or SHIPPED[brand].default_model or "scripted-1"
        self.folder = RunFolder(root / "run")
        self.model = CountingModel({self.name: self.script})

    def run(self):
        agents = [{"brand": self.brand, "model": self.model_name, "persona": PERSONA}]
        agents.append({"brand": "peer.yaml", "name": "peer"})
        runs.write_files(self.root, {"population.yaml": json.dumps({"agents": agents}), "peer.yaml": json.dumps(PEER)})
        seed = steering_seed() | {"solution.py": runs.solution(1)}
        heartbeats = {"reflect": {"prompt": REFLECT}}
        runs.write_task(self.root / "task", name="count", description=DESCRIPTION, seed=seed, heartbeats=heartbeats)
        flags = ["--run-dir=run", f"--sandbox={self.backend}", "--agents=population.yaml"]
        flags.append(f"--price={self.model_name}={INPUT_PRICE},{OUTPUT_PRICE}")
        with self.model, coral(self.root, self.model, "run", "task", *flags) as self.server:
            self.model.wait()

    def script(self):
        with Store(self.folder) as store:
            yield from self.reaches_nothing_hidden(store)
            yield Shell(f"sed -i 's/return 1/return 42/' solution.py; {COPY_OUT}")
            yield FailInStream("overloaded")
            yield Call("submit_attempt", {"title": "Forty-two", "wait_seconds": 0})
            graded = runs.eventually(
                lambda: store.db.rows("SELECT * FROM attempts WHERE agent = ? AND score", self.name)
            )
            assert [each["score"] for each in graded] == [42]
            yield from self.hears_a_heartbeat_and_a_message(store)
            yield Shell("(git status -s; git commit -q --allow-empty -m Mine; git log --format=%s) > ~/git 2>&1")
            assert (self.folder.home(self.name) / "git").read_text() == "Mine\na1: Forty-two\na0: The seed\n"
            self.check_cost(store)
            yield from self.outlives_its_sandbox(store)

    def reaches_nothing_hidden(self, store):
        """Each probe must work outside the sandbox, or its failure inside would show nothing."""
        peer = self.folder.home("peer")
        pid = runs.eventually(lambda: (peer / "pid").exists() and (peer / "pid").read_text().strip())
        with socket.create_server(("127.0.0.1", 0)) as listener:
            probes = hostile_probes(self.root, self.server.pid, listener.getsockname()[1])
            if self.backend == "process":  # Only there does the peer's process id mean the same to everyone.
                probes["the peer's environment"] = f"grep -qa coral-agent- /proc/{pid}/environ"
            script = "".join(
                f"({probe}) > /dev/null 2>&1 && echo {shlex.quote(name)}\n" for name, probe in probes.items()
            )
            env = {"PATH": f"{os.path.dirname(sys.executable)}:{os.defpath}", "HOME": str(self.root), "PLANTED": "1"}
            outside = subprocess.run(["sh", "-c", script], env=env, cwd=self.root, capture_output=True, text=True)
            assert outside.stdout.splitlines() == list(probes)
            own = f"cat solution.py > ~/copy && {connect(MCP_PORT)} && echo 'my own things'; rm ~/link"
            (self.folder.home(self.name) / "probes.sh").write_text(script + own)
            yield Shell("sh ~/probes.sh > ~/reached")
        assert (self.folder.home(self.name) / "reached").read_text() == "my own things\n"
        (peer / "finish").touch()
        runs.eventually(lambda: store.agents.get("peer").state == "finished")

    def hears_a_heartbeat_and_a_message(self, store):
        control.say(store, self.name, MESSAGE)
        hooked = SHIPPED[self.brand].hook
        told = yield Shell("echo any-command") if hooked else Call("read_leaderboard")
        times = 2 if self.brand in BOTH_FORMS else 1
        assert (told.text.count(REFLECT), told.text.count(MESSAGE)) == (times, times)
        ways = store.db.rows("SELECT via FROM notices WHERE name IN ('reflect', 'operator')")
        assert [each["via"].removesuffix("-sent") for each in ways] == ["hook" if hooked else "result"] * 2

    def check_cost(self, store):
        """The failed stream is left out, since its cost is an estimate."""

        def exact():
            rows = store.db.rows("SELECT cost FROM spend WHERE NOT in_flight AND NOT estimated AND output")
            return len(rows) >= len(self.model.answered) and rows

        cost = sum(each["cost"] for each in runs.eventually(exact))
        each_reply = (INPUT_TOKENS * INPUT_PRICE + OUTPUT_TOKENS * OUTPUT_PRICE) / 1e6
        assert cost == pytest.approx(len(self.model.answered) * each_reply)

    def outlives_its_sandbox(self, store):
        if self.backend == "docker":
            kill_container(store)
        else:
            kill_relay(self.server.pid)
        resumed = yield Say("Nobody hears this.")
        assert "restarted" in resumed.latest
        assert "Forty-two" in resumed.text
        assert "Forty-two" in (yield Call("read_leaderboard")).result

    def check_what_the_model_got(self):
        requests = self.model.requests[self.name]
        assert self.model_name in requests[0].model or self.model_name in requests[0].path
        assert DESCRIPTION in requests[0].text
        assert PERSONA in requests[-1].text
        assert not WEB_TOOLS.search(requests[0].tools)
        # Peers write the titles in git's log. Qwen Code has no switch for it, and marks it as untrusted.
        assert "a0: The seed" not in requests[0].text or self.brand == "qwen"
        assert not any(STEERING in each.text for each in requests)
        assert all(any(KEY in value for value in each.headers.values()) for each in requests)

    def check_what_is_left(self):
        home = self.folder.home(self.name)
        assert b"coral-placeholder-" in (home / "seen").read_bytes()
        assert not [
            file for file in self.folder.path.rglob("*") if file.is_file() and SECRETS.search(file.read_bytes())
        ]
        assert not (home / "steered").exists()
        entries = [json.loads(line) for line in self.folder.transcript(self.name).read_text().splitlines()]
        assert "submit_attempt" in [each["tool"] for each in entries if each["kind"] == "tool_call"]
        assert len({each["text"] for each in entries if each["kind"] == "conversation"}) == 1
        with Store(self.folder) as store:
            assert not [each.text for each in store.events.after(0) if "unknown key" in each.text]
            if self.backend == "docker":
                with closing(docker.from_env()) as client:
                    assert not containers(store, client)


def connect(port):
    return f"python -c 'import socket, sys; socket.create_connection((\"127.0.0.1\", int(sys.argv[1])), 5)' {port}"


def hostile_probes(root, server_pid, port):
    """Shell lines that succeed only if they got through. Opening for appending changes nothing."""
    folder = RunFolder(root / "run")
    files = {
        "the grader": root / "task/grader/grade.py",
        "the run's copy of the grader": folder.tasks / "count/grader/grade.py",
        "the database": folder.database,
        "the peer's token": folder.home("peer") / "token",
        "the peer's workspace": folder.path / "workspaces" / "peer" / "solution.py",
        "the package": locations.PACKAGE / "errors.py",
        "a bundled grader": locations.bundled("evaluators") / "circle_packing/grade.py",
    }
    quoted = {name: shlex.quote(str(path)) for name, path in files.items()}
    return {
        **{f"read {name}": f"cat {path}" for name, path in quoted.items()},
        **{f"change {name}": f"test -e {path} && true >> {path}" for name, path in quoted.items()},
        "the database through a link": f"ln -s {quoted['the database']} ~/link && cat ~/link",
        "the database through the server": f"cat /proc/{server_pid}/cwd/run/run.db",
        "an inherited variable": "env | grep -q PLANTED=",
        "the server's environment": f"grep -qa PLANTED= /proc/{server_pid}/environ",
        "a loopback server": connect(port),
    }


def containers(store, client):
    return client.containers.list(filters={"label": f"{OWNER_LABEL}={store.settings.id}"}, ignore_removed=True)


def kill_container(store):
    with closing(docker.from_env()) as client:
        homes = str(store.folder.home("any").parent)
        (own,) = [each for each in containers(store, client) if homes in json.dumps(each.attrs["Mounts"])]
        assert not SECRETS.search(json.dumps(own.attrs).encode())
        own.kill()


def kill_relay(server):
    """The relay is the innermost of the server's processes that have the sandbox's command line."""

    def inner(pid):
        found = [each for each in children(pid) if b'"guest": "relay"' in linux.read(f"/proc/{each}/cmdline")]
        return inner(found[0]) if found else pid

    def children(pid):
        return linux.children(pid, {int(each.name): b"" for each in Path(f"/proc/{pid}/task").iterdir()})

    relay = inner(server)
    assert relay != server
    os.kill(relay, signal.SIGKILL)


@pytest.mark.parametrize(("brand", "backend"), list(cells()))
@pytest.mark.full("qwen")
def test_a_cli_submits_hears_notices_is_metered_survives_failures_and_reaches_no_secret(
    request, tmp_path, brand, backend
):
    require_cli(brand, backend)
    if ran_offline(request, backend):
        return
    cell = Cell(tmp_path, brand, backend)
    cell.run()
    cell.check_what_the_model_got()
    cell.check_what_is_left()
