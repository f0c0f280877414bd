import json
import socket
import subprocess
import sys
import threading

import pytest

from coral_mcp.guest import hook


def run_hook(env):
    done = subprocess.run(
        [sys.executable, "-IS", hook.__file__, "AfterTool"], env=env, input=b"{}" * 100_000, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, b"")
    return json.loads(done.stdout)


def answered_with(reply):
    asked = []

    def answer():
        with listener.accept()[0] as connection:
            asked.append(connection.recv(4096))
            connection.sendall(reply)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=answer, daemon=True).start()
        said = run_hook({"CORAL_URL": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", "CORAL_TOKEN": "mine"})
    assert asked[0].startswith(b"POST /notices ")
    assert b"Bearer mine\r\n" in asked[0]
    return said


def test_notices_reach_the_cli_as_text():
    said = answered_with('HTTP/1.1 200 OK\r\n\r\nThink "é"\r\n\r\nagain'.encode())
    assert said == {"hookSpecificOutput": {"hookEventName": "AfterTool", "additionalContext": 'Think "é"\r\n\r\nagain'}}


@pytest.mark.parametrize("reply", [b"HTTP/1.1 200 OK\r\n\r\n", b"HTTP/1.1 401 No\r\n\r\nWrong token", b"", b"\xff"])
def test_no_notices_and_any_failure_say_nothing(reply):
    assert answered_with(reply) == {}


def test_without_a_server_it_says_nothing():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert run_hook({"CORAL_URL": f"http://127.0.0.1:{closed.getsockname()[1]}/mcp", "CORAL_TOKEN": "x"}) == {}
    assert run_hook({}) == {}
