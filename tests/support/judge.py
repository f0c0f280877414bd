"""A judge model on loopback, whose replies a test scripts."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer

KEY = "dummy-key-for-the-judge"


@contextmanager
def scripted_judge(monkeypatch, answer):
    """Yields the value for `grader.judge`. `answer` takes the prompt and the Authorization header.

    It returns the reply's text, or a status and the `error` object of a failure.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            content = answer(request["messages"][-1]["content"], self.headers["authorization"])
            usage = {"prompt_tokens": 9, "completion_tokens": 1}
            status, reply = 200, {"choices": [{"message": {"content": content}}], "usage": usage}
            if isinstance(content, tuple):
                status, reply = content[0], {"error": content[1]}
            with suppress(ConnectionError):  # A test may kill the client.
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *args):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        monkeypatch.setenv("CORAL_JUDGE_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("CORAL_JUDGE_API_KEY", KEY)
        try:
            yield {"api": "openai", "model": "gpt-4o"}
        finally:
            server.shutdown()
