"""A thread that repeats one pass, and outlives the passes that fail."""

import logging
import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from fanfold_shared.db.faults import is_transient
from fanfold_shared.model.error_text import in_words, traceback_for_log
from fanfold_shared.model.errors import FanfoldError

log = logging.getLogger("fanfold")
RETRY_SECONDS = 0.5
Result = TypeVar("Result")


def _clean_traceback(record: logging.LogRecord) -> bool:
    """Formatters take a traceback's text from the record, so this holds for the user's too."""
    if record.exc_info:
        record.exc_text = traceback_for_log(logging.Formatter().formatException(record.exc_info))
    return True


log.addFilter(_clean_traceback)


def is_expected(error: BaseException) -> bool:
    return isinstance(error, FanfoldError) or is_transient(error)


def in_background(call: Callable[[], Result], name: str) -> Future[Result]:
    """For users' code that may hang, on a thread that the interpreter will not wait for."""
    answer: Future[Result] = Future()

    def ask() -> None:
        try:
            answer.set_result(call())
        except BaseException as error:
            answer.set_exception(FanfoldError(in_words(error)))

    threading.Thread(target=ask, name=f"fanfold-{name}", daemon=True).start()
    return answer


class Loop:
    """Each pass returns the seconds until the next, or None to wait until it is woken.

    Wakes that come within `rest` seconds of the last one share a pass.
    """

    def __init__(self, name: str, one_pass: Callable[[], float | None], rest: float = 0) -> None:
        self.problem: str | None = None
        self._name = name
        self._pass = one_pass
        self._rest = rest
        self._woken = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._repeat, name=f"fanfold-{name}", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        self._stopped = True
        self.wake()

    def join(self, timeout: float | None = None) -> None:
        if self._thread.is_alive():
            self._thread.join(timeout)

    def _repeat(self) -> None:
        rested_at = 0.0
        while not self._stopped:
            wait = self._try_pass()
            due_at = math.inf if wait is None else time.monotonic() + wait
            if self._woken.wait(wait):
                if (pause := min(rested_at, due_at) - time.monotonic()) > 0:
                    time.sleep(pause)
                rested_at = time.monotonic() + self._rest
                self._woken.clear()

    def _try_pass(self) -> float | None:
        try:
            wait = self._pass()
        except Exception as error:
            problem = in_words(error)
            if problem != self.problem:
                trace = not is_expected(error)
                log.warning("The %s will try again: %s", self._name, problem, exc_info=trace)
            self.problem = problem
            return RETRY_SECONDS
        if self.problem:
            log.info("The %s works again", self._name)
            self.problem = None
        return wait
