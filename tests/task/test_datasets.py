import hashlib
import http.server
import os
import threading
from types import SimpleNamespace

import pytest

from coral_mcp import locations
from coral_mcp.errors import CoralError
from coral_mcp.run.create import create_run
from coral_mcp.run.validate import validate
from coral_mcp.sandbox.mounts import hidden_paths
from coral_mcp.store.store import Store
from coral_mcp.task.datasets import fetch_datasets
from coral_mcp.task.load import load_task
from tests.support.runs import write_files, write_task

ANSWER = b"42"
SHA256 = hashlib.sha256(ANSWER).hexdigest()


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
    return load_task(str(write_task(folder / "task", grader=grader, **settings)))


def test_a_file_is_downloaded_once_and_only_when_a_run_is_created(source, tmp_path):
    assert source.asked == []
    for name in ("one", "two"):
        with Store(create_run(source.task, tmp_path / name)) as store:
            assert (store.tasks.first().grader / "answer.txt").read_bytes() == ANSWER
    assert source.asked == ["/moved", "/answer"]


def test_the_cache_is_hidden_from_the_sandboxes_of_other_tasks_too(source):
    cached = fetch_datasets(source.task.spec.grader).files["answer.txt"]
    assert cached.parent in hidden_paths([])


def test_a_damaged_copy_is_downloaded_again(source):
    fetch_datasets(source.task.spec.grader).files["answer.txt"].write_bytes(b"4")
    assert fetch_datasets(source.task.spec.grader).files["answer.txt"].read_bytes() == ANSWER


def test_the_download_goes_through_the_users_proxy(source, monkeypatch):
    monkeypatch.setenv("HTTP_PROXY", source.url)
    fetch_datasets(source.task.spec.grader)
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
        create_run(source.task, tmp_path / "run")
    assert (list(locations.datasets().iterdir()), (tmp_path / "run").exists()) == ([], False)


def test_a_given_folder_replaces_the_download(source, tmp_path, monkeypatch):
    monkeypatch.setenv("CORAL_MCP_DATASETS", str(tmp_path))
    with pytest.raises(CoralError, match=r"must name a folder that holds answer\.txt"):
        fetch_datasets(source.task.spec.grader)
    write_files(tmp_path, {"answer.txt": ANSWER})
    assert (fetch_datasets(source.task.spec.grader).warnings, source.asked) == ((), [])


def test_a_name_cannot_lead_out_of_the_graders_folder(tmp_path):
    with pytest.raises(CoralError, match="datasets"):
        task_with(tmp_path, "http://127.0.0.1/", name="../answer.txt")


@pytest.mark.anyio
async def test_only_the_grader_can_read_a_given_file_even_inside_a_data_folder(tmp_path, monkeypatch, backend_name):
    folder = write_files(tmp_path / "data", {"answer.txt": "43", "open.txt": "1"})
    monkeypatch.setenv("CORAL_MCP_DATASETS", str(folder))
    peek = """
        import os
        def run(name):
            try:
                return open(os.path.join(os.environ["CORAL_DATA_ALL"], name)).read()
            except OSError:
                return ""
    """
    grade = """
        def grade(submission):
            seen = [submission.call("solution:run", name) for name in ("open.txt", "answer.txt")]
            return int(open("answer.txt").read() + "".join(seen))
    """
    task = task_with(tmp_path, "http://127.0.0.1/", grade=grade, seed={"solution.py": peek}, data={"all": str(folder)})
    attempt = await validate(task, None, backend_name, lambda line: None)
    assert attempt["score"] == 431
    assert any("another sha256" in warning for warning in attempt["warnings"])
