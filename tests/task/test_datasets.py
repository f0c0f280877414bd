import hashlib
import http.server
import os
import threading
from types import SimpleNamespace

import pytest

from coral_mcp import CoralError, Run, load_task
from tests.support.backends import require
from tests.support.in_process import validate
from tests.support.runs import write_files, write_task

ANSWER = b"42"
SHA256 = hashlib.sha256(ANSWER).hexdigest()
PEEK = """
    import os
    def run(name):
        try:
            return open(os.path.join(os.environ["CORAL_DATA_ALL"], name)).read()
        except OSError:
            return ""
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A loopback server, which is a proxy too, and an empty cache."""
    state = SimpleNamespace(body=ANSWER, status=200, asked=[])

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.asked.append(self.path)
            self.send_response(302 if self.path == "/moved" else state.status)
            self.send_header("Location", "/answer")
            self.end_headers()
            self.wfile.write(state.body)

        def log_message(self, *_):
            pass

    for name in [each for each in os.environ if each.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("CORAL_MCP_DATASETS", raising=False)
    monkeypatch.setenv("CORAL_MCP_CACHE", str(tmp_path / "cache"))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{server.server_port}"
        state.close = lambda: (server.shutdown(), server.server_close())
        state.task = task_with(tmp_path, f"{state.url}/moved")
        yield state
        server.shutdown()


def task_with(folder, url, name="answer.txt", **settings):
    grader = {"datasets": {name: {"url": url, "sha256": SHA256.upper()}}}
    return load_task(write_task(folder / "task", grader=grader, **settings))


def answer_in_new_run(task, folder):
    with Run.create(task, run_dir=folder):
        return (folder / "tasks/toy/grader/answer.txt").read_bytes()


def test_a_file_is_downloaded_once_and_only_when_a_run_is_created(source, tmp_path):
    assert source.asked == []
    assert [answer_in_new_run(source.task, tmp_path / name) for name in ("one", "two")] == [ANSWER, ANSWER]
    assert source.asked == ["/moved", "/answer"]


def test_the_cache_is_hidden_from_the_sandboxes_of_other_tasks_too(source, tmp_path):
    require("bubblewrap")
    answer_in_new_run(source.task, tmp_path / "run")
    write_files(tmp_path / "cache", {"open.txt": "1"})
    grade = f"""
        def grade(submission):
            return int("".join(submission.call("solution:run", name) for name in ("open.txt", "datasets/{SHA256}")))
    """
    other = write_task(tmp_path / "other", grade=grade, seed={"solution.py": PEEK}, data={"all": "../cache"})
    assert validate(other, sandbox="bubblewrap")["score"] == 1


def test_a_damaged_copy_is_downloaded_again(source, tmp_path):
    write_files(tmp_path / "cache/datasets", {SHA256: "4"})
    assert answer_in_new_run(source.task, tmp_path / "run") == ANSWER


def test_the_download_goes_through_the_users_proxy(source, tmp_path, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", source.url)
    answer_in_new_run(source.task, tmp_path / "run")
    assert source.asked == [f"{source.url}/moved"]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda source, _: vars(source).update(body=b"Please log in"), f"expects {SHA256}"),
        (lambda source, _: vars(source).update(status=404), "the answer was 404"),
        (lambda source, _: source.close(), "Check the connection"),
        (lambda _, patch: patch.setenv("SSL_CERT_FILE", "/no/such/file"), "SSL_CERT_FILE"),
        (lambda source, patch: patch.setenv("HTTP_PROXY", source.url.replace("http", "odd")), "Unknown scheme"),
    ],
)
def test_a_failed_download_names_the_fix_and_keeps_nothing(source, tmp_path, monkeypatch, spoil, words):
    spoil(source, monkeypatch)
    with pytest.raises(CoralError, match=rf"{words}.*save it as answer\.txt, and set CORAL_MCP_DATASETS"):
        answer_in_new_run(source.task, tmp_path / "run")
    assert (os.listdir(tmp_path / "cache/datasets"), (tmp_path / "run").exists()) == ([], False)


def test_a_given_folder_replaces_the_download(source, tmp_path, monkeypatch):
    monkeypatch.setenv("CORAL_MCP_DATASETS", str(tmp_path))
    with pytest.raises(CoralError, match=r"must name a folder that holds answer\.txt"):
        answer_in_new_run(source.task, tmp_path / "run")
    write_files(tmp_path, {"answer.txt": ANSWER})
    assert (validate(source.task.file)["warnings"], source.asked) == ([], [])


def test_a_name_cannot_lead_out_of_the_graders_folder(tmp_path):
    with pytest.raises(CoralError, match="datasets"):
        task_with(tmp_path, "http://127.0.0.1/", name="../answer.txt")


def test_only_the_grader_can_read_a_given_file_even_inside_a_data_folder(tmp_path, monkeypatch, backend_name):
    folder = write_files(tmp_path / "data", {"answer.txt": "43", "open.txt": "1"})
    monkeypatch.setenv("CORAL_MCP_DATASETS", str(folder))
    grade = """
        def grade(submission):
            seen = [submission.call("solution:run", name) for name in ("open.txt", "answer.txt")]
            return int(open("answer.txt").read() + "".join(seen))
    """
    task = task_with(tmp_path, "http://127.0.0.1/", grade=grade, seed={"solution.py": PEEK}, data={"all": str(folder)})
    attempt = validate(task.file, sandbox=backend_name)
    assert attempt["score"] == 431
    assert any("another sha256" in warning for warning in attempt["warnings"])
