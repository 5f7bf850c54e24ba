"""/metrics, /live and /ready, over HTTP."""

import logging
import socket
import socketserver
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.util import find_spec
from typing import Any

from eventbus.operations.metrics.inspector import Inspectable

logger = logging.getLogger("eventbus")

_TEXT = "text/plain; charset=utf-8"
_NEEDS_EXTRA = '/metrics needs prometheus-client. Install eventbus with its "metrics" extra.'


class MetricsServer(socketserver.ThreadingTCPServer):
    """Creating it binds the port, or raises `OSError`."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 64

    def __init__(self, host: str, port: int, inspected: Inspectable) -> None:
        self.inspected = inspected
        self.has_metrics = find_spec("prometheus_client") is not None
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _MetricsRequestHandler)

    @contextmanager
    def serving(self) -> Iterator[None]:
        host, port = self.socket.getsockname()[:2]
        shown = f"[{host}]" if ":" in host else host
        threading.Thread(target=self.serve_forever, name="eventbus-http", daemon=True).start()
        if self.has_metrics:
            logger.info("Serving /metrics, /live and /ready at http://%s:%d", shown, port)
        else:
            logger.info("Serving /live and /ready at http://%s:%d (%s)", shown, port, _NEEDS_EXTRA)
        with self:
            try:
                yield
            finally:
                self.shutdown()

    def handle_error(self, request: Any, client_address: Any) -> None:
        logger.debug("A request for metrics or a probe failed.", exc_info=True)


class _MetricsRequestHandler(BaseHTTPRequestHandler):
    server: MetricsServer
    server_version, sys_version = "eventbus", ""
    timeout = 10

    def do_GET(self) -> None:
        match self.path.partition("?")[0].rstrip("/"):
            case "/metrics" if self.server.has_metrics:
                from eventbus.operations.metrics import exposition

                body = exposition.render(self.server.inspected)
                self._reply(HTTPStatus.OK, body, exposition.CONTENT_TYPE)
            case "/metrics":
                self._reply(HTTPStatus.NOT_IMPLEMENTED, f"{_NEEDS_EXTRA}\n".encode())
            case "/live":
                self._reply_to_probe(self.server.inspected.why_not_live())
            case "/ready":
                self._reply_to_probe(self.server.inspected.why_not_ready())
            case _:
                self._reply(HTTPStatus.NOT_FOUND, b"Try /metrics, /live or /ready.\n")

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        """Logs nothing, since probes come every few seconds."""

    def _reply_to_probe(self, reasons: list[str]) -> None:
        status = HTTPStatus.SERVICE_UNAVAILABLE if reasons else HTTPStatus.OK
        self._reply(status, "".join(f"{line}\n" for line in reasons or ["ok"]).encode())

    def _reply(self, status: HTTPStatus, body: bytes, content_type: str = _TEXT) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)
