"""A role's `/healthz`: 200 when it is well, and else 503 with the reason."""

import socket
import threading
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from fanfold_shared.model.errors import UsageError

Problem = Callable[[], str | None]


def listen(host: str, port: int, option: str) -> socket.socket:
    """Open a listening socket. If that fails, the error tells the user to change `option`."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
    except (OSError, TypeError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise UsageError(
            f"Cannot listen on {host}:{port}: {reason}. Check the host, or choose another {option}."
        ) from None


def serve(host: str, port: int, problem: Problem) -> None:
    """Answer from a thread until the process exits."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 5

        def do_GET(self) -> None:
            if self.path.partition("?")[0] != "/healthz":
                self._answer(HTTPStatus.NOT_FOUND, "Ask for /healthz.")
            elif reason := problem():
                self._answer(HTTPStatus.SERVICE_UNAVAILABLE, reason)
            else:
                self._answer(HTTPStatus.OK, "ok")

        def _answer(self, status: HTTPStatus, text: str) -> None:
            body = f"{text}\n".encode(errors="backslashreplace")
            self.send_response(status)
            self.send_header("Content-Type", "text/plain; charset=utf-8")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """Probes come every few seconds, and would drown the log."""

    server = ThreadingHTTPServer((host, port), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listen(host, port, "--health-port")
    threading.Thread(target=server.serve_forever, name="fanfold-health", daemon=True).start()
