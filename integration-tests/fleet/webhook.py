"""A webhook on loopback, which keeps the coordinator's alerts."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from client import Json


class Webhook:
    def __init__(self, log: Path) -> None:
        self.alerts: list[Json] = []
        self._log = log
        keep = self._keep

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self) -> None:
                length = int(self.headers["content-length"])
                body = self.rfile.read(length)
                # The coordinator may be killed in the middle of a request.
                if len(body) == length:
                    keep(json.loads(body))
                    self.send_response(204)
                    self.end_headers()

            def log_message(self, format: str, *args: object) -> None:
                pass

        self._server = HTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}/"
        threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True).start()

    def _keep(self, alert: Json) -> None:
        # A coordinator that was killed before it saw the answer posts the same alert again, with the same id.
        if all(earlier["id"] != alert["id"] for earlier in self.alerts):
            self.alerts.append(alert)
        with self._log.open("a") as log:
            print(json.dumps(alert), file=log)

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
