"""Local HTTP servers that stand where a webhook, PagerDuty or Slack would, and enforce their contracts."""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hook:
    """Takes any JSON. Put (status, headers) pairs in `faults` to have the next requests fail."""

    def __init__(self):
        self.received, self.faults, self.headers, self.attempts = [], [], [], 0
        hook = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                body = self.rfile.read(int(self.headers["Content-Length"]))
                hook.attempts += 1
                status, headers = hook.faults.pop(0) if hook.faults else (hook.judge(body, self.headers), {})
                if status < 300:
                    hook.received.append(json.loads(body))
                    hook.headers.append(self.headers)
                self.send_response(status)
                for name, value in (headers | {"Content-Length": "2"}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"ok")

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/hook"

    def judge(self, body, headers):
        return 200 if headers["Content-Type"] == "application/json" else 415

    def about(self, rule, state="firing"):
        return [message for message in self.received if message["rule"] == rule and message["state"] == state]

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


class PagerDuty(Hook):
    """Events API v2. `open` holds the incidents that were triggered and not resolved."""

    def __init__(self):
        super().__init__()
        self.open = set()

    def judge(self, body, headers):
        event = json.loads(body)
        payload, incident = event.get("payload", {}), (event.get("routing_key", ""), event.get("dedup_key", ""))
        if len(body) > 512_000 or len(incident[0]) != 32 or not 0 < len(incident[1]) <= 255:
            return 400
        if event.get("event_action") == "resolve":
            self.open.discard(incident)
            return 202
        complete = 0 < len(payload.get("summary", "")) <= 1024 and payload.get("source")
        if (
            event.get("event_action") != "trigger"
            or not complete
            or payload.get("severity") not in ("critical", "error", "warning", "info")
        ):
            return 400
        self.open.add(incident)
        return 202


class Slack(Hook):
    """An incoming webhook that also refuses any text that Slack would read as markup."""

    def judge(self, body, headers):
        text = json.loads(body).get("text", "")
        return 200 if 0 < len(text) <= 4000 and not re.search(r"[<>]|&(?!amp;|lt;|gt;)", text) else 400
