"""A WSGI server on loopback that keeps connections alive, which werkzeug's does not, and stops at once."""

import contextlib
import io
import socket
import socketserver
import threading
from collections.abc import Callable
from typing import Any

from moto.moto_server.werkzeug_app import MotoRequestHandler
from werkzeug.wrappers import Response

from msgflow.testing.local.world import Json


class RequestHandler(MotoRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server_version = "msgflow"
    server: Any

    def run_wsgi(self) -> None:
        environ = self.make_environ()
        # The body is read before the app takes its lock, so that a stalled client holds up nobody.
        length = -1 if environ.pop("wsgi.input_terminated", False) else int(environ.get("CONTENT_LENGTH") or 0)
        body = environ["wsgi.input"].read(length)
        if len(body) < length:
            self.close_connection = True
            return
        environ.pop("HTTP_TRANSFER_ENCODING", None)
        environ |= {"wsgi.input": io.BytesIO(body), "CONTENT_LENGTH": str(len(body))}
        response = self.server.app(environ)
        has_body = self.command != "HEAD" and response.status_code not in (204, 304)
        content = response.get_data() if has_body else b""
        if has_body:
            response.headers["Content-Length"] = str(len(content))
        response.headers.setdefault("Date", self.date_time_string())
        lines = [f"HTTP/1.1 {response.status}", *(f"{name}: {value}" for name, value in response.headers), "", ""]
        self.wfile.write("\r\n".join(lines).encode("latin-1") + content)

    def log(self, type: str, message: str, *args: Any) -> None:
        pass


class Server(socketserver.TCPServer):
    request_queue_size = 1024
    allow_reuse_address = True
    # werkzeug's handler reads these.
    ssl_context, multithread, multiprocess = None, True, False

    def __init__(self, app: Callable[[Json], Response], port: int = 0) -> None:
        super().__init__(("127.0.0.1", port), RequestHandler)
        self.app = app
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self._stopping = False
        self._connections: dict[socket.socket, threading.Thread] = {}
        self._acceptor = threading.Thread(target=self._accept, name="local-aws", daemon=True)
        self._acceptor.start()

    def stop(self) -> None:
        """Requests in progress still get their reply."""
        self._stopping = True
        with contextlib.suppress(OSError), socket.socket() as waker:
            waker.connect(self.socket.getsockname())
        self._acceptor.join()
        self.server_close()
        connections = self._connections.copy()
        for connection in connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RD)
        for thread in connections.values():
            thread.join(timeout=1)

    def process_request(self, request: Any, client_address: Any) -> None:
        thread = threading.Thread(target=self._serve, args=(request, client_address), name="local-aws", daemon=True)
        self._connections[request] = thread
        thread.start()

    def _accept(self) -> None:
        while not self._stopping:
            self.handle_request()

    def _serve(self, connection: socket.socket, address: Any) -> None:
        try:
            with contextlib.suppress(OSError):
                self.finish_request(connection, address)
        finally:
            self.shutdown_request(connection)
            del self._connections[connection]
