"""What is said when Prefect's server is not the one that was expected."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from prefect.settings import temporary_settings


class _SameAnswer(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.send_response(self.server.status)
        self.end_headers()
        self.wfile.write(b"<html>")

    do_POST = do_GET

    def log_message(self, *args):
        pass


@pytest.fixture
def impostor():
    with ThreadingHTTPServer(("127.0.0.1", 0), _SameAnswer) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        url = f"http://user:hunter2@127.0.0.1:{server.server_port}"
        with temporary_settings({"api.url": url, "client.server_version_check_enabled": False}):
            yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "cure"), [(404, "ends in /api"), (200, "ends in /api"), (401, "PREFECT_API_KEY")]
)
def test_a_wrong_server_is_not_taken_for_a_missing_block_or_deployment(
    site, impostor, status, cure
):
    impostor.status = status
    site.set(
        alerts=[{"block": "slack-webhook/a"}, {"deployment": "a/b"}, {"url": {"block": "secret/a"}}]
    )
    result = site.command("alerts", "test", "CONFIG")
    assert [cure in line for line in result.stdout.splitlines()] == [True] * 3, result.stdout
    assert "hunter2" not in result.output
