"""The HTTP endpoints."""

import logging
import socket
import socketserver
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any
from urllib.parse import unquote

from prometheus_client import generate_latest

from gradvitals_collector.config import Config
from gradvitals_collector.hub import Hub
from gradvitals_collector.metrics import Snapshot
from gradvitals_collector.report import brief, report, to_json
from gradvitals_protocol.addresses import join_host_port

_RUN_PATH = "/api/runs/"
_JSON, _TEXT = "application/json", "text/plain; charset=utf-8"
_EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"
_log = logging.getLogger(__name__)


class WebServer(socketserver.ThreadingTCPServer):
    """Not `HTTPServer`, whose start-up waits on a DNS look-up. `lock` guards `hub`."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(self, host: str, port: int, config: Config) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.url = f"http://{join_host_port(host, self.server_address[1])}"
        self.hub, self.lock = Hub(self.url, config), threading.Lock()
        self.last_prometheus_scrape_s: float | None = None

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.exception("an HTTP request failed")


class _Handler(BaseHTTPRequestHandler):
    server: WebServer
    timeout = 30

    def do_GET(self) -> None:
        path, hub, now_s = self.path.partition("?")[0], self.server.hub, time.time()
        if path == "/metrics":
            with self.server.lock:
                snapshot = Snapshot(hub)
            self._send(HTTPStatus.OK, _EXPOSITION, generate_latest(snapshot))
            if "X-Prometheus-Scrape-Timeout-Seconds" in self.headers:
                self.server.last_prometheus_scrape_s = now_s
        elif path == "/healthz":
            with self.server.lock:  # answers only while steps can be taken in
                pass
            self._send(HTTPStatus.OK, _TEXT, b"ok\n")
        elif path in ("/", "/api/runs", _RUN_PATH):
            with self.server.lock:
                runs = [brief(run, now_s) for run in hub.runs.values()]
            self._send_json(HTTPStatus.OK, runs)
        elif path.startswith(_RUN_PATH):
            name = unquote(path.removeprefix(_RUN_PATH))
            with self.server.lock:
                found = report(hub.runs[name], now_s) if name in hub.runs else None
            self._send_json(HTTPStatus.OK if found else HTTPStatus.NOT_FOUND, found or {"error": f"no run {name!r}"})
        else:
            self._send_json(HTTPStatus.NOT_FOUND, {"error": "try /metrics, /healthz, /api/runs or /api/runs/RUN"})

    do_HEAD = do_GET

    def _send_json(self, status: HTTPStatus, value: object) -> None:
        self._send(status, _JSON, to_json(value).encode() + b"\n")

    def _send(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Content-Type-Options", "nosniff")
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def handle(self) -> None:
        try:
            super().handle()
        except ConnectionError:
            _log.debug("an HTTP client went away")

    def log_message(self, format: str, *args: Any) -> None:
        _log.debug(format, *args)
