"""Keeps a number of worker processes alive, for `worker --processes`.

Each child is a new interpreter, so it shares no connection with the parent. A child reports its
health through a pipe, and stops when the pipe closes, since that means that the parent has died.
"""

import logging
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Self

from fanfold.hosting.health import Problem
from fanfold_shared.model.errors import UsageError
from fanfold_shared.runtime.loop import Loop

log = logging.getLogger("fanfold")
_POLL_SECONDS = 0.2
_REPORT_SECONDS = 0.5
_SILENT_SECONDS = 30.0  # a child that is silent for this long is reported as frozen
_ORPHAN_SECONDS = 3.0  # how long a child has to checkpoint once its parent is gone
_SHORT_LIFE_SECONDS = 10.0
_SCALE_SECONDS = 1.0
# Scaling down takes this many low readings in a row, so that a short gap between two runs does not
# stop children that are needed again at once.
_SCALE_DOWN_READINGS = 5


class Child:
    def __init__(self, command: Sequence[str]) -> None:
        self._pipe, theirs = Pipe()
        with theirs:
            descriptor = theirs.fileno()
            self.process = subprocess.Popen(
                [*command, f"--parent-pipe={descriptor}"],
                stdin=subprocess.DEVNULL,
                pass_fds=[descriptor],
            )
        self.started_at = time.monotonic()
        self.heard_at: float | None = None
        self._report = ""

    @property
    def problem(self) -> str | None:
        if time.monotonic() - (self.heard_at or self.started_at) > _SILENT_SECONDS:
            return f"Process {self.process.pid} does not answer."
        return self._report or None

    def is_alive(self) -> bool:
        with suppress(EOFError, OSError):
            while self._pipe.poll():
                self._report = self._pipe.recv_bytes().decode()
                self.heard_at = time.monotonic()
        return self.process.poll() is None


class Supervisor:
    """Keeps `wanted()` children, within `sizes`. While `wanted` raises, the number stays."""

    def __init__(self, command: Sequence[str], sizes: range, wanted: Callable[[], int]) -> None:
        if sys.platform == "win32":  # which cannot hand a child its pipe
            raise UsageError("--processes needs Linux or macOS. Start several workers instead.")
        self._command = command
        self._sizes = sizes
        self._wanted = wanted
        self._size = sizes[0]
        self._readings: deque[int] = deque(maxlen=_SCALE_DOWN_READINGS)
        self._children: list[Child] = []
        self._leaving: list[Child] = []
        self._early_deaths = 0
        self._start_at = 0.0
        self._keeper = Loop("supervisor", self._keep)
        self._loops = [self._keeper, *([Loop("scaler", self._scale)] if len(sizes) > 1 else [])]

    @property
    def problem(self) -> str | None:
        children = self._children.copy()
        problems = [each.problem for each in self._loops] + [each.problem for each in children]
        started = sum(child.heard_at is not None for child in children)
        if started < self._sizes[0]:
            problems.append(f"{started} of {self._sizes[0]} processes have started.")
        return next(filter(None, problems), None)

    def __enter__(self) -> Self:
        for loop in self._loops:
            loop.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        for loop in self._loops:
            loop.stop()
        self._keeper.join()
        self._shrink_to(0)
        for child in self._leaving:
            child.process.wait()

    def kill(self) -> None:
        for child in (*self._children, *self._leaving):
            child.process.kill()

    def _scale(self) -> float:
        self._readings.append(self._wanted())
        size = min(max(*self._readings, self._sizes[0]), self._sizes[-1])
        if size != self._size:
            log.info("Scaling from %d to %d processes", self._size, size)
            self._size = size
            self._keeper.wake()
        return _SCALE_SECONDS

    def _keep(self) -> float:
        self._leaving = [child for child in self._leaving if child.is_alive()]
        for child in self._children.copy():
            if not child.is_alive():
                self._children.remove(child)
                self._back_off_after(child)
        self._shrink_to(self._size)
        # Children that are still shutting down count towards the maximum.
        size = min(self._size, self._sizes[-1] - len(self._leaving))
        while len(self._children) < size and time.monotonic() >= self._start_at:
            self._children.append(Child(self._command))
        return _POLL_SECONDS

    def _shrink_to(self, size: int) -> None:
        while len(self._children) > size:
            self._leaving.append(self._children[-1])
            self._children.pop().process.terminate()

    def _back_off_after(self, child: Child) -> None:
        now = time.monotonic()
        is_early = now - child.started_at < _SHORT_LIFE_SECONDS
        self._early_deaths = min(self._early_deaths + 1, 10) if is_early else 0
        # A child that died at start-up is restarted slowly. One that had started may have met a row
        # that crashes it. Isolating that row takes several restarts, so they come quickly.
        longest = 30.0 if child.heard_at is None else 1.0
        delay = min(0.1 * (2**self._early_deaths - 1), longest)
        self._start_at = now + delay
        code = child.process.returncode
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        log.warning("Process %d %s. Another starts in %.1f s", child.process.pid, how, delay)


class Parent:
    """A child's end of the pipe to the supervisor.

    It is made before the app is imported, so that a child whose import hangs still exits with its
    parent.
    """

    def __init__(self, descriptor: int, stop: Callable[[], None]) -> None:
        os.set_inheritable(descriptor, False)
        self._report: Problem | None = None
        self._pipe = Connection(descriptor)
        self._stop = stop
        threading.Thread(target=self._follow, name="fanfold-parent", daemon=True).start()

    def report(self, problem: Problem) -> None:
        """Start to report this process's health.

        The first report is sent at once. Without it, the supervisor would take an early crash in a
        handler for a failure to start, and would restart slowly.
        """
        with suppress(OSError):
            self._send(problem)
        self._report = problem

    def _send(self, problem: Problem) -> None:
        self._pipe.send_bytes((problem() or "").encode(errors="replace"))

    def _follow(self) -> None:
        with suppress(OSError):
            while not self._pipe.poll(_REPORT_SECONDS):
                if self._report:
                    self._send(self._report)
        log.warning("The parent process is gone, so this one stops too")
        self._stop()
        time.sleep(_ORPHAN_SECONDS)
        os._exit(1)
