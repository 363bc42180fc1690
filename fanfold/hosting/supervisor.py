"""Keeps a number of worker processes alive, for `worker --processes`.

Each child is a new interpreter, so it shares no connection with the parent. A pipe ties it to the
parent: it reports its health there, and takes the pipe's end for the parent's death.
"""

import logging
import os
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from types import TracebackType
from typing import Self

from fanfold.hosting.health import Problem
from fanfold_shared.runtime.loop import Loop

log = logging.getLogger("fanfold")
_LOOK_SECONDS = 0.2
_REPORT_SECONDS = 0.5
_SILENT_SECONDS = 30.0  # then a child is taken for frozen
_ORPHAN_SECONDS = 3.0  # for a child to checkpoint in, once its parent is gone
_SHORT_LIFE_SECONDS = 10.0
_SCALE_SECONDS = 1.0
_SCALE_DOWN_READINGS = 5  # so that a lull between two runs costs no restart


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

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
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
        # Those that are leaving still count towards the most that the machine should hold.
        size = min(self._size, self._sizes[-1] - len(self._leaving))
        while len(self._children) < size and time.monotonic() >= self._start_at:
            self._children.append(Child(self._command))
        return _LOOK_SECONDS

    def _shrink_to(self, size: int) -> None:
        while len(self._children) > size:
            self._leaving.append(self._children[-1])
            self._children.pop().process.terminate()

    def _back_off_after(self, child: Child) -> None:
        now = time.monotonic()
        is_early = now - child.started_at < _SHORT_LIFE_SECONDS
        self._early_deaths = min(self._early_deaths + 1, 10) if is_early else 0
        # One that got to work may have met a row that kills it, and finding that takes restarts.
        longest = 30.0 if child.heard_at is None else 1.0
        delay = min(0.1 * (2**self._early_deaths - 1), longest)
        self._start_at = now + delay
        code = child.process.returncode
        how = f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"
        log.warning("Process %d %s. Another starts in %.1f s", child.process.pid, how, delay)


class Parent:
    """A child's end of the pipe. Made before the app is imported, since that may hang."""

    def __init__(self, descriptor: int, stop: Callable[[], None]) -> None:
        os.set_inheritable(descriptor, False)
        self._report: Problem | None = None
        self._pipe = Connection(descriptor)
        self._stop = stop
        threading.Thread(target=self._follow, name="fanfold-parent", daemon=True).start()

    def report(self, problem: Problem) -> None:
        """The first goes at once, so that a death in a handler is not taken for one at start."""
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
