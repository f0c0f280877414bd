import json

import httpx2
import pytest

from coral_mcp.agents.transcript import Transcript, TranscriptEntry
from coral_mcp.analysis.transcripts import TranscriptReader
from coral_mcp.store.folder import RunFolder
from tests.support.live import connect
from tests.support.runs import invoke, started, write_task


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.anyio
async def test_say_reaches_one_agent_or_all_by_result_or_by_hook_and_only_once(tmp_path):
    write_task(tmp_path / "task")
    with started("serve", "task", "--sandbox", "process", "--sharing", "none", cwd=tmp_path) as server:
        async with connect(**server.invite("ann")) as ann, httpx2.AsyncClient(trust_env=False) as http:
            bob = {"Authorization": f"Bearer {server.invite('bob')['token']}"}
            assert invoke("say", "ann", "Try a/b tests").stdout == "Sent to ann.\n"
            invoke("say", server.folder, "For ${ALL}")
            assert [each["text"] for each in (await ann.data("read_leaderboard"))["notices"]] == [
                "Try a/b tests",
                "For ${ALL}",
            ]
            hook = server.url.replace("/mcp", "/notices")
            assert (await http.post(hook)).status_code == 401
            assert [(await http.post(hook, headers=bob)).text for _ in range(2)] == [
                "[message: operator]\nFor ${ALL}",
                "",
            ]
            assert "Did you mean 'bob'?" in invoke("say", "--to", "bobb", "Hello", check=False).stderr


def test_logs_follows_every_agent_until_the_run_stops(tmp_path):
    write_task(tmp_path / "task", seed={"solution.py": "RATE = 0.5\nrun = lambda: RATE\n"})
    with started("run", "task", "--agents", "tuner:2", "--sandbox", "process", cwd=tmp_path) as server:
        server.wait_for("started")
        with started("logs", "-f", cwd=tmp_path) as logs:
            logs.wait_for("tuner-1 says:")
            logs.wait_for("tuner-2 says:")
            invoke("stop")
            assert logs.process.wait(30) == 0
    Transcript(RunFolder(server.folder).transcript("tuner-1"), "token").add(
        [TranscriptEntry("tool_call", "\x1b[2J\nfake", "Bash")]
    )
    assert invoke("logs", "-n", 1).stdout.endswith(" tuner-1 calls Bash: \\x1b[2J\n    fake\n")
    lines = invoke("logs", "tuner-2", "--json").stdout.splitlines()
    assert {json.loads(line)["agent"] for line in lines} == {"tuner-2"}


def test_a_transcript_reader_gives_each_whole_line_once_across_a_cut_line_and_a_rotation(tmp_path):
    folder = RunFolder(tmp_path)
    file, tail = folder.transcript("ann"), TranscriptReader(folder, "ann")
    transcript = Transcript(file, "token")
    assert tail.read() == []
    transcript.add([TranscriptEntry("text", f"{count} {'x' * 9000}") for count in range(100)])
    assert [line.text.split()[0] for line in tail.read(2)] == ["98", "99"]
    with file.open("a") as stream:
        stream.write('{"time": 1, "kind": "text", ')
        stream.flush()
        assert tail.read() == []
        stream.write('"text": "late"}\n')
    assert [line.text for line in tail.read()] == ["late"]
    file.rename(f"{file}.1")
    transcript.add([TranscriptEntry("text", "new")])
    assert [line.text for line in tail.read()] == ["new"]
