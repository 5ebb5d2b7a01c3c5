"""A paging service on loopback. It speaks each service's documented protocol, and keeps pages."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from uuid import UUID, uuid4

from apprise.plugins import jira, opsgenie, pagerduty, squadcast

KEY = "a1b2c3d4" * 4
# By the first part of the path: the fields of the key and the text, and what resolves a page.
FIELDS = {
    "splunk": ("entity_id", "state_message", "message_type", "RECOVERY"),
    "goalert": ("dedup", "details", "action", "close"),
    "incidentio": ("deduplication_key", "description", "status", "resolved"),
    "squadcast": ("event_id", "description", "status", "resolve"),
    "signl4": ("X-S4-ExternalID", "body", "X-S4-Status", "resolved"),
    "pagertree": ("id", "description", "event_type", "resolve"),
    "opsimate": ("id", "summary", "status", "resolved"),
}
SERVICES = ["pagerduty", "opsgenie", "jira", *FIELDS]


class Pager(ThreadingHTTPServer):
    """`answers` replace the next replies: a status refuses, and "lost" acts but says 500."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.open, self.woken, self.requests, self.answers = {}, [], [], []

    def url(self, service):
        here = f"127.0.0.1:{self.server_port}"
        return {
            "pagerduty": f"pagerduty://{KEY}@{KEY}",
            "splunk": f"splunk://team@{KEY}",
            "goalert": f"goalert://{here}/goalert/{UUID(KEY)}",
            "pagertree": "pagertree://int_a1b2c3d4",
            "incidentio": f"incidentio://{KEY}/01JABCDEFGHJKMNPQRSTVWXYZ0",
            "opsimate": f"opsimate://{KEY}@{here}/opsimate",
        }.get(service, f"{service}://{KEY}")

    def page(self, key, text):
        key = key or str(uuid4())
        if key not in self.open:
            self.open[key] = text
            self.woken.append(key)

    def take(self, path, headers, body):
        service = path.split("/")[1]
        if service == "pagerduty":
            return self._event(body)
        if service in ("opsgenie", "jira"):
            return self._alert(path, body) if headers["Authorization"] == f"GenieKey {KEY}" else 401
        key, text, action, resolve = FIELDS[service]
        if body.get(action) == resolve:
            self.open.pop(body[key], None)
        else:
            self.page(body.get(key), body[text])
        return {"incidentio": 202, "goalert": 204}.get(service, 200)

    def _event(self, body):
        """PagerDuty's Events API v2."""
        if body["routing_key"] != KEY or len(body.get("dedup_key", "")) > 255:
            return 400
        if body["event_action"] == "resolve":
            self.open.pop(body["dedup_key"], None)
            return 202
        payload = body["payload"]
        is_valid = payload["source"] and payload["severity"] in ("critical", "warning", "info")
        if body["event_action"] != "trigger" or not is_valid or len(payload["summary"]) > 1024:
            return 400
        self.page(body.get("dedup_key"), payload["summary"])
        return 202

    def _alert(self, path, body):
        """The Alert API of Opsgenie and Jira. It answers 202 even for an alert it does not know."""
        if closing := re.fullmatch(r"/\w+/v2/alerts/([^/]+)/close\?identifierType=alias", path):
            self.open.pop(closing[1], None)
        elif not path.endswith("/v2/alerts") or not 0 < len(body["message"]) <= 130:
            return 422
        else:
            self.page(body.get("alias"), body["description"])
        return 202


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(body)
        answer = self.server.answers.pop(0) if self.server.answers else None
        status = answer if isinstance(answer, int) else None
        status = status or self.server.take(self.path, self.headers, body)
        self.send_response(500 if answer == "lost" else status)
        self.end_headers()
        self.wfile.write(json.dumps({"requestId": str(uuid4())}).encode())

    def log_message(self, *args):
        pass


@contextmanager
def paging_service(patch):
    """Apprise's addresses for the hosted services point here meanwhile."""
    with Pager() as server:
        here = f"http://127.0.0.1:{server.server_port}"
        for regions, path in [
            (pagerduty.PAGERDUTY_API_LOOKUP, "pagerduty/v2/enqueue"),
            (opsgenie.OPSGENIE_API_LOOKUP, "opsgenie/v2/alerts"),
            (jira.JIRA_API_LOOKUP, "jira/v2/alerts"),
            (squadcast.SQUADCAST_API_LOOKUP, "squadcast/{key}"),
        ]:
            for region in regions:
                patch.setitem(regions, region, f"{here}/{path}")
        for name in ("Splunk", "IncidentIO", "SIGNL4", "PagerTree"):
            plugin = f"apprise.plugins.{name.lower()}.Notify{name}"
            patch.setattr(f"{plugin}.notify_url", f"{here}/{name.lower()}/")
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()
