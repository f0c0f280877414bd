"""A judge model on loopback, whose replies a test scripts."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

KEY = "dummy-key-for-the-judge"


@contextmanager
def scripted_judge(monkeypatch, answer):
    """Yields the value for `grader.judge`. `answer` takes the prompt and the Authorization header."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
            content = answer(request["messages"][-1]["content"], self.headers["authorization"])
            usage = {"prompt_tokens": 9, "completion_tokens": 1}
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": content}}], "usage": usage}).encode())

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
