"""Serves the dashboard on a port of its own."""

import asyncio
import logging
import socket
import threading
from contextlib import AbstractContextManager, nullcontext

import uvicorn

from fanfold.app import App
from fanfold.hosting import health
from fanfold.web.application import create_app
from fanfold.web.guard import HOW_TO_SET_A_TOKEN, checked_token, is_loopback
from fanfold_shared.model.errors import UsageError

log = logging.getLogger("fanfold.web")
_GRACE_SECONDS = 3


def check_address(app: App, host: str) -> None:
    """Refuse an address that other machines can reach, unless a token is set."""
    if not checked_token(app.deployment.settings.web_token) and not is_loopback(host):
        raise UsageError(
            f"Other machines could reach the dashboard on {host!r}, so it needs a token. "
            f"{HOW_TO_SET_A_TOKEN}"
        )


def serve(app: App, host: str, port: int, stop: threading.Event) -> None:
    """Serve until `stop` is set, on any thread. Signals are left to the caller."""
    check_address(app, host)
    config = uvicorn.Config(
        create_app(app),
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        date_header=False,
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    with _listen(host, port) as listener:
        shown = f"[{host}]" if ":" in host else host
        log.info("The dashboard is at http://%s:%d", shown, listener.getsockname()[1])
        _Server(config, stop).run([listener])


def _listen(host: str, port: int) -> socket.socket:
    listener = health.listen(host, port, "--port")
    # Turn off Nagle's algorithm, which holds a reply's body back until its headers are
    # acknowledged. Accepted connections inherit the option.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, stop: threading.Event) -> None:
        super().__init__(config)
        self._stop = stop

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext()

    async def main_loop(self) -> None:
        """Sleep until told to stop, where uvicorn's own loop wakes ten times a second."""
        loop, stopped = asyncio.get_running_loop(), asyncio.Event()

        def relay() -> None:
            self._stop.wait()
            if not loop.is_closed():
                loop.call_soon_threadsafe(stopped.set)

        # A daemon, so that it cannot hold up the exit of a process that was interrupted.
        threading.Thread(target=relay, name="fanfold-web-stop", daemon=True).start()
        await stopped.wait()
