import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from coral_mcp.guest.tuner.client import Disconnected, McpClient

ANSWER = {
    "jsonrpc": "2.0",
    "id": 1,
    "result": {"content": [{"type": "text", "text": "hi"}], "structuredContent": {"a": 1}},
}
JSON = (200, "application/json", json.dumps(ANSWER))


@pytest.fixture
def client_of():
    """A client of a loopback server that gives these replies in turn. None hangs up."""
    script = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            if script and (reply := script.pop(0)):
                self.send_response_only(reply[0])
                self.send_header("Content-Type", reply[1])
                self.end_headers()
                self.wfile.write(reply[2].encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()

        def make(*replies):
            script.extend(replies)
            return McpClient(f"http://127.0.0.1:{server.server_port}/mcp", "token", sleep=lambda seconds: None)

        yield make
        server.shutdown()


def test_an_event_stream_is_read_past_pings_and_notifications(client_of):
    answer = "".join(f"data: {line}\r\n" for line in json.dumps(ANSWER, indent=1).splitlines())
    stream = f': ping\n\nid: 0\ndata:\n\ndata: {{"method": "notifications/progress"}}\n\nevent: message\r\n{answer}\r\n'
    result = client_of((200, "text/event-stream; charset=utf-8", stream)).call("read_task")
    assert (result.text, result.data, result.refused) == ("hi", {"a": 1}, False)


def test_a_call_outlasts_a_server_that_is_restarting(client_of):
    cut_short = [(200, "application/json", '{"jso'), (200, "text/event-stream", "data: {")]
    assert client_of(None, (502, "text/plain", ""), *cut_short, JSON).call("read_task").text == "hi"


def test_a_server_that_never_returns_ends_the_call(client_of):
    with pytest.raises(Disconnected, match="has not answered"):
        client_of().call("read_task")


def test_a_wrong_token_is_not_retried(client_of):
    with pytest.raises(Disconnected, match="CORAL_TOKEN"):
        client_of((401, "text/plain", ""), JSON).call("read_task")


def test_a_protocol_error_is_a_refusal(client_of):
    error = {"jsonrpc": "2.0", "id": 1, "error": {"code": -32602, "message": "Unknown tool"}}
    result = client_of((200, "application/json", json.dumps(error))).call("write_note")
    assert (result.refused, result.text) == (True, "Unknown tool")
