"""Serves /healthz and /metrics from a thread of its own, which handlers cannot block."""

import socket
import socketserver
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler
from typing import Any

from opentelemetry import metrics

from msgflow.core.errors import ConfigError

_TEXT = "text/plain; charset=utf-8"
_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"
NO_METRICS = "/metrics needs msgflow's `metrics` extra. From its source folder: pip install '.[metrics]'"


def export_metrics() -> Callable[[], bytes] | None:
    """Returns what renders the page, or None without the extra. An app's own MeterProvider is left in place."""
    try:
        from opentelemetry.exporter.prometheus import PrometheusMetricReader
        from opentelemetry.sdk.metrics import MeterProvider
        from prometheus_client import generate_latest
    except ImportError:
        return None
    if not isinstance(metrics.get_meter_provider(), MeterProvider):
        metrics.set_meter_provider(MeterProvider([PrometheusMetricReader()]))
    return generate_latest


@contextmanager
def monitor(host: str, port: int, problems: Callable[[], list[str]], page: Callable[[], bytes] | None) -> Iterator[str]:
    """Yields the server's URL. The worker is healthy while `problems` returns none."""

    class Pages(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            match self.path.partition("?")[0]:
                case "/healthz":
                    found = problems()
                    self.answer(503 if found else 200, "\n".join(found or ["ok"]))
                case "/metrics" if page:
                    self.answer(200, page().decode().rstrip("\n"), _PROMETHEUS)
                case "/metrics":
                    self.answer(501, NO_METRICS)
                case _:
                    self.answer(404, "Try /healthz or /metrics.")

        do_HEAD = do_GET

        def answer(self, status: int, text: str, content_type: str = _TEXT) -> None:
            body = f"{text}\n".encode()
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, format: str, *args: Any) -> None:
            """A line for each probe would drown the worker's log."""

    class Server(socketserver.ThreadingTCPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        allow_reuse_address = daemon_threads = True

    try:
        server = Server((host, port), Pages)
    except (OSError, TypeError) as error:  # A host name that cannot be encoded raises TypeError.
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {getattr(error, 'strerror', error)}. Choose another --port or --host."
        ) from None
    with server:
        threading.Thread(target=server.serve_forever, args=(0.1,), name="msgflow-monitor", daemon=True).start()
        try:
            yield f"http://{f'[{host}]' if ':' in host else host}:{server.server_address[1]}"
        finally:
            server.shutdown()
