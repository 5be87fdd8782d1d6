"""The HTTP endpoints."""

import base64
import hmac
import logging
import socket
import socketserver
import ssl
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, unquote

from prometheus_client import generate_latest

from gradvitals_collector.frozen import DamagedError
from gradvitals_collector.hub import Hub
from gradvitals_collector.metrics import Snapshot
from gradvitals_collector.recording import recording_of
from gradvitals_collector.report import headline, to_json
from gradvitals_collector.store import StoreError
from gradvitals_collector.views import VIEWS
from gradvitals_protocol.addresses import join_host_port
from gradvitals_protocol.keys import Keys

MOST_CLIENTS = 256
_SCRAPE_PATIENCE_S, _STALE_S = 0.015, 1.5
_JSON, _LINES, _TEXT = "application/json", "application/x-ndjson", "text/plain; charset=utf-8"
_EXPOSITION = "text/plain; version=0.0.4; charset=utf-8"
_PATHS = "/, /metrics, /healthz, /api/runs or /api/runs/RUN"
_BRIEF = "run", "state", "step"
_PAGE = Path(__file__).with_name("page")
_PAGE_TYPES = {".html": "text/html; charset=utf-8", ".css": "text/css", ".js": "text/javascript; charset=utf-8"}
_PAGE_FILES = {"/": _PAGE / "index.html"} | {f"/page/{file.name}": file for file in _PAGE.glob("*.*s")}
_POLICY = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
_NEEDS_CREDENTIAL = "give the output of `gradvitals token --read` as a bearer token, or as the password of any user"
_log = logging.getLogger(__name__)


class TurnLock:
    """A thread that releases a plain lock and at once asks again gets it, which would starve a scrape."""

    def __init__(self) -> None:
        self._next, self._lock = threading.Lock(), threading.Lock()

    def acquire(self, timeout_s: float = -1) -> bool:
        if not self._next.acquire(timeout=timeout_s):
            return False
        try:
            return self._lock.acquire(timeout=timeout_s)
        finally:
            self._next.release()

    def __enter__(self) -> None:
        self.acquire()

    def release(self) -> None:
        self._lock.release()

    def __exit__(self, *error: object) -> None:
        self.release()


class WebServer(socketserver.ThreadingTCPServer):
    """Not `HTTPServer`, whose start-up waits on a DNS look-up. `lock` guards `hub`, which is set before it serves."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 128
    hub: Hub

    def __init__(self, host: str, port: int, keys: Keys | None, tls: ssl.SSLContext | None) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        shown = socket.gethostname() if host in ("0.0.0.0", "::") else host
        self.url = f"http{'s' * bool(tls)}://{join_host_port(shown, self.server_address[1])}"
        self.lock, self.keys = TurnLock(), keys
        self.has_been_scraped = False  # by Prometheus
        self._latest: Snapshot | None = None

    def snapshot(self) -> Snapshot:
        """A fresh one, unless a long merge holds the lock and there is one from just before it."""
        latest = self._latest
        if latest is not None and time.time() - latest.taken_s < _STALE_S:
            if not self.lock.acquire(_SCRAPE_PATIENCE_S):
                return self._latest or latest
        else:
            self.lock.acquire()
        try:
            self._latest = Snapshot(self.hub, time.time())
            return self._latest
        finally:
            self.lock.release()

    def verify_request(self, request: Any, client_address: Any) -> bool:
        return threading.active_count() < MOST_CLIENTS

    def handle_error(self, request: Any, client_address: Any) -> None:
        _log.exception("an HTTP request failed")


class _Handler(BaseHTTPRequestHandler):
    server: WebServer
    timeout = 30

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        given = dict(parse_qsl(query))
        topic, _, name = path.removeprefix("/api/").partition("/")
        name, number = unquote(name) or given.get("run", ""), given.get("incident", "")[:18]
        try:
            if path == "/healthz":
                with self.server.lock:  # answers only while steps can be taken in
                    pass
                self._send(HTTPStatus.OK, _TEXT, b"ok\n")
            elif not self._is_allowed():
                self._send_json(HTTPStatus.UNAUTHORIZED, {"error": _NEEDS_CREDENTIAL})
            elif path == "/metrics":
                self._send_metrics()
            elif path in _PAGE_FILES and (path != "/" or "text/html" in self.headers.get("Accept", "")):
                file = _PAGE_FILES[path]
                self._send(HTTPStatus.OK, _PAGE_TYPES[file.suffix], file.read_bytes())
            elif path == "/" or (topic in ("runs", "status") and not name):
                self._send_runs(is_brief=topic != "status")
            elif topic == "recordings":
                self._send_recording(name)
            elif topic in VIEWS:
                self._send_view(topic, name, int(number) if number.isdecimal() else None)
            else:
                self._send_json(HTTPStatus.NOT_FOUND, {"error": f"try {_PATHS}"})
        except (StoreError, DamagedError) as error:
            self._send_json(HTTPStatus.INTERNAL_SERVER_ERROR, {"error": f"cannot read the store: {error}"})

    do_HEAD = do_GET

    def _is_allowed(self) -> bool:
        if self.server.keys is None:
            return True
        scheme, _, given = self.headers.get("Authorization", "").strip().partition(" ")
        secret = given.strip().encode()
        if scheme.lower() == "basic":
            with suppress(ValueError):
                secret = base64.b64decode(secret).partition(b":")[2]
        return hmac.compare_digest(secret, self.server.keys.read_credential.encode())

    def _send_metrics(self) -> None:
        snapshot = self.server.snapshot()
        self._send(HTTPStatus.OK, _EXPOSITION, generate_latest(snapshot))
        if "X-Prometheus-Scrape-Timeout-Seconds" in self.headers:
            self.server.hub.keeper.scraped_s, self.server.has_been_scraped = snapshot.taken_s, True

    def _send_runs(self, *, is_brief: bool) -> None:
        keeper = self.server.hub.keeper
        with self.server.lock:
            stored = {listing.run: listing.headline() for listing in keeper.store.listings()}
            runs = list((stored | {run.name: headline(run, time.time()) for run in keeper.runs.values()}).values())
        self._send_json(HTTPStatus.OK, [{key: run[key] for key in _BRIEF} for run in runs] if is_brief else runs)

    def _send_view(self, topic: str, name: str, number: int | None) -> None:
        keeper = self.server.hub.keeper
        with self.server.lock:
            run = keeper.read(name, now_s := time.time())
            found = run and VIEWS[topic](run, keeper.store, now_s, number)
        if found is None:
            self._send_json(HTTPStatus.NOT_FOUND, {"error": f"no incident {number}" if run else f"no run {name!r}"})
        else:
            self._send_json(HTTPStatus.OK, found)

    def _send_recording(self, name: str) -> None:
        """A reader knows that the stream is whole by its last line."""
        keeper, lock = self.server.hub.keeper, self.server.lock
        with lock:
            run = keeper.read(name, now_s := time.time())
            lines = recording_of(run, keeper.store, now_s, lock) if run else None
        if lines is None:
            self._send_json(HTTPStatus.NOT_FOUND, {"error": f"no run {name!r}"})
            return
        self._begin(HTTPStatus.OK, _LINES)
        self.end_headers()
        try:
            for line in () if self.command == "HEAD" else lines:
                self.wfile.write(line.encode())
        except (StoreError, DamagedError) as error:
            _log.error("cannot read a recording from the store: %s", error)

    def _send_json(self, status: HTTPStatus, value: object) -> None:
        self._send(status, _JSON, to_json(value).encode() + b"\n")

    def _send(self, status: HTTPStatus, content_type: str, body: bytes) -> None:
        self._begin(status, content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def _begin(self, status: HTTPStatus, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("X-Content-Type-Options", "nosniff")
        self.send_header("Content-Security-Policy", _POLICY)
        self.send_header("Cache-Control", "no-store")
        if status == HTTPStatus.UNAUTHORIZED:
            self.send_header("WWW-Authenticate", 'Basic realm="gradvitals"')

    def handle(self) -> None:
        try:
            super().handle()
        except (ConnectionError, ssl.SSLError):
            _log.debug("an HTTP client went away, or does not speak TLS")

    def log_message(self, format: str, *args: Any) -> None:
        """A request's line may hold a secret."""
