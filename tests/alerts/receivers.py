"""A real HTTP server and a real SMTP server on loopback, which keep what they are sent."""

import json
import socket
import threading
from contextlib import contextmanager
from email import message_from_bytes, policy
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from aiosmtpd.controller import Controller


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Receiver(ThreadingHTTPServer):
    """Answers by `script[path]`: statuses, "hang", "drip" or "slow" in turn. The last stays."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.script, self.requests, self.closing = {}, [], threading.Event()
        self.retry_after = "0"

    def url(self, path="/hook", scheme="http"):
        return f"{scheme}://127.0.0.1:{self.server_port}{path}"

    def got(self, path="/hook"):
        """The bodies that were accepted."""
        return [r["body"] for r in self.requests if (r["path"], r["answer"]) == (path, 200)]

    def events(self):
        """The events of each accepted body's findings."""
        return [[each["event"] for each in body["findings"]] for body in self.got()]

    def tries(self, path="/hook"):
        return [request for request in self.requests if request["path"] == path]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        script = self.server.script.get(self.path, [200])
        answer = script.pop(0) if len(script) > 1 else script[0]
        request = {"path": self.path, "headers": self.headers, "body": body, "answer": answer}
        self.server.requests.append(request)
        if answer == "hang":
            self.server.closing.wait()
        elif answer == "drip":
            self.wfile.write(b"HTTP/1.1 200 OK\r\nSlow: ")
            while not self.server.closing.wait(0.1):
                self.wfile.write(b"x")
        elif answer == "slow":
            self.server.closing.wait(4.5)
            self.send_response(200)
            self.end_headers()
        else:
            self.send_response(answer)
            self.send_header("Location", "/elsewhere")
            self.send_header("Retry-After", self.server.retry_after)
            self.end_headers()
            # Real services echo the path, token and all, in their errors.
            self.wfile.write(b"ok" if answer == 200 else self.path.encode())

    def log_message(self, *args):
        pass


@contextmanager
def http_receiver():
    with Receiver() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.closing.set()
        server.shutdown()


class Mailbox:
    def __init__(self):
        self.port, self.messages = free_port(), []
        self.url = f"mailto://127.0.0.1:{self.port}?from=monitor@example.org&to=team@example.org"

    async def handle_DATA(self, server, session, envelope):
        self.messages.append(message_from_bytes(envelope.content, policy=policy.default))
        return "250 OK"


@contextmanager
def smtp_receiver():
    mailbox = Mailbox()
    server = Controller(
        mailbox, "127.0.0.1", mailbox.port, server_hostname="localhost", ready_timeout=60
    )
    server.start()
    yield mailbox
    server.stop()
