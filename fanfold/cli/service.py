"""The life of a role's process: wait for the database, serve, and leave on a signal."""

import gc
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from fanfold.app import App
from fanfold.hosting.process import Process
from fanfold.hosting.signals import Stop
from fanfold.hosting.supervisor import Supervisor
from fanfold_shared.db.faults import is_transient
from fanfold_shared.model.error_text import in_words
from fanfold_shared.model.errors import UsageError
from fanfold_shared.runtime.loop import RETRY_SECONDS

log = logging.getLogger("fanfold")
_YOUNG_OBJECTS = 250_000  # well above the rows that a process's threads hold at once


def collect_less_often() -> None:
    """Make Python's garbage collector run rarely, and skip the objects that exist already.

    Batches create many short-lived rows. At the default threshold they cause constant collections,
    and the full ones scan all of the app's objects too.
    """
    gc.freeze()
    gc.set_threshold(_YOUNG_OBJECTS)


def require_database_url(app: App, role: str) -> None:
    if not app.deployment.settings.database_url:
        raise UsageError(
            f"`fanfold {role}` needs the database that the fleet shares: set "
            "FANFOLD_DATABASE_URL. To run everything in one process on SQLite, use `fanfold serve`."
        )


class Service:
    """Waits for the database, then runs `roles` until it is stopped.

    It waits only through outages. Any other error is raised.
    """

    def __init__(self, app: App, roles: Process | Supervisor | None) -> None:
        self._app = app
        self._roles = roles
        self._why_not_ready: str | None = "It is starting."
        for name in (None, *app.deployment.databases.names):
            app.engine(name)  # a missing driver shows here

    def problem(self) -> str | None:
        if self._why_not_ready:
            return self._why_not_ready
        return self._roles.problem if self._roles else self._database_problem()

    def run(self, name: str, stop: Stop) -> None:
        while problem := self._database_problem():
            if problem != self._why_not_ready:
                log.warning("The %s waits: %s", name, problem)
                self._why_not_ready = problem
            if stop.wait(RETRY_SECONDS):
                return
        self._why_not_ready = None
        with ExitStack() as stack:
            if self._roles and not stop.wait(0):
                stack.enter_context(self._roles)
            log.info("The %s has started in namespace %s", name, self._app.store.namespace)
            # Python runs signal handlers only on the main thread, so that must wake regularly.
            while not stop.wait(0.2):
                pass
            self._why_not_ready = "It is stopping."
            log.info("The %s is stopping. A second signal ends it at once", name)
        log.info("The %s has stopped", name)

    def _database_problem(self) -> str | None:
        try:
            self._app.store.now()
        except Exception as error:
            if not is_transient(error):
                raise
            return in_words(error)
        return None


@contextmanager
def dashboard(app: App, host: str, port: int, on_failure: Callable[[], None]) -> Iterator[None]:
    """Serve the dashboard on a thread while the block runs."""
    from fanfold import web

    leave = threading.Event()

    def serve() -> None:
        try:
            web.serve(app, host, port, leave)
        finally:
            if not leave.is_set():
                log.error("The dashboard has failed")
                on_failure()

    thread = threading.Thread(target=serve, name="fanfold-web", daemon=True)
    thread.start()
    try:
        yield
        if not thread.is_alive():
            raise SystemExit(1)
    finally:
        leave.set()
        thread.join()
