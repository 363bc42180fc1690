"""The rows just past a shard's cursor, each with its call. One shard thread has it at a time."""

import math
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from fanfold_shared.model.errors import UsageError
from fanfold_shared.sources import Page, Position, Walk
from fanfold_shared.sources.calls import CallOptions
from fanfold_workers.calls.call import Call, CallContext, Queue, Reading
from fanfold_workers.calls.caller import MOST_BYTES, Caller
from fanfold_workers.calls.fingerprints import fingerprints
from fanfold_workers.calls.results import Result
from fanfold_workers.calls.running import on_loop
from fanfold_workers.calls.shelf import Shelf

# A result is committed or saved within two of these, which is all that a crash can lose.
TICK_SECONDS = 0.4
_READING_SECONDS = 0.1  # with small parents there is a query for each, and batches must go on
_MOST_ROWS = 100_000  # in a process, since each takes some memory however small it is
_STEADY_READS = 3


class Window:
    def __init__(
        self, caller: Caller, walk: Walk, shelf: Shelf, context: Callable[[Page], CallContext]
    ) -> None:
        self.line: list[Call] = []  # in the source's order
        self.calls: dict[str, Call] = {}  # by place. After `read_again`, not all are in the line.
        self.queue = Queue()
        self.shelf = shelf
        self.frontier: Position = None  # it has read up to here
        self.has_ended = False
        self.rows_allowed = math.inf  # in the line, from now on
        self.is_closing = False
        self.may_go_on = True  # whether its thread may take the run's next shard
        self.first_call: CallOptions | None = None
        self._began = time.monotonic()
        self.save_at = self._began + TICK_SECONDS
        self._caller = caller
        self._walk, walk.is_for_calls = walk, True
        self._unsaved: set[str] = set()  # the places that had results at the last tick
        self._context = context
        self._answered = 0  # at the line's head, as far as is known
        self._row_bytes = 0
        on_loop(caller.queues.append, self.queue)

    # Filling it.

    def open(self, cursor: Position) -> None:
        self.shelf.load()
        self.frontier = cursor

    def wants_rows(self, wanted: int) -> bool:
        """Whether half of so many calls have started. Its thread is woken when they have."""
        self.queue.low_water = wanted // 2
        return len(self.queue.waiting) <= wanted // 2 and not self.has_ended

    def read_ahead(self, upto: Position, wanted: int, most: float, attempts: int) -> None:
        """Read until `wanted` more calls wait for their turn, or the line has `most` rows."""
        queue, began = self.queue, time.monotonic()
        shards = max(len(self._caller.queues), 1)
        most = min(most, self.rows_allowed, _MOST_ROWS / shards)
        new: list[Call] = []
        try:
            while not self.has_ended and len(new) < wanted and len(self.line) < most:
                if self.line and self._row_bytes * shards > MOST_BYTES:
                    break
                size = int(min(wanted, most - len(self.line)))
                if not (page := self._read(upto, max(size, 1))):
                    break
                new += self._add(page, attempts)
                self.frontier, self.has_ended = page.position(len(page.items)), page.is_last
                if time.monotonic() - began > _READING_SECONDS:
                    queue.woken.set()
                    break
        finally:
            if new:
                on_loop(self._caller.submit, new)

    def _read(self, upto: Position, size: int) -> Page | None:
        """None if the next row cannot be read. The batch that gets there deals with that."""
        while size:
            try:
                return self._walk.read(self.frontier, upto, size, None)
            except UsageError:
                raise
            except Exception:
                size //= 4
        return None

    def _add(self, page: Page, attempts: int) -> list[Call]:
        """Put its rows in the line, and return the calls that have to be made."""
        if not page.items:
            return []
        self.first_call = self.first_call or page.call
        ctx = self._context(page)
        ends, new = page.group_ends and set(page.group_ends), []
        for number, (place, (fingerprint, size)) in enumerate(
            zip(page.places(), fingerprints(page), strict=True)
        ):
            row = Reading(page, ctx, number, fingerprint, size, not ends or number + 1 in ends)
            if call := self.calls.get(place):
                call.row = row
            else:
                call = self.calls[place] = Call(place, row, self.queue, attempts=attempts)
                if found := self.shelf.take(place, fingerprint):
                    self._answer(call, found)
            if call.state == "answered" and call.result and call.result.fingerprint != fingerprint:
                self.queue.bytes_out += call.result.size
                call.state, call.result = "new", None
            if not page.call:  # only some of the parents' sources have a `.map`
                self._answer(call, Result.of(None, fingerprint))
            if call.state == "new":
                new.append(call)
            self.line.append(call)
            self._row_bytes += size
        return new

    def _answer(self, call: Call, result: Result) -> None:
        call.state, call.result = "answered", result
        self.queue.bytes_out -= result.size

    def has_steady_rows(self, upto: Position) -> bool:
        """Refuse, before any call is paid for, a select whose rows differ at every read."""
        seen: set[tuple[str, int]] = set()
        for _ in range(_STEADY_READS):
            page = self._read(upto, 16)
            if not (page and page.items):
                return False
            if not (page.can_change and seen.isdisjoint(now := fingerprints(page))):
                return True
            seen.update(now)
        raise UsageError(
            "The rows given to map() differ each time they are read, as with now() or random(), "
            "so every call would be made again and again. Take that column out of the select, or "
            "use ctx.scheduled_for in its place."
        )

    def read_again(self, cursor: Position) -> None:
        """The rows have changed. The calls of those that have not are kept."""
        on_loop(self._caller.withdraw, self.queue)
        self.line, self.frontier, self.has_ended = [], cursor, False
        self._answered = self._row_bytes = 0

    # Its head.

    def answered_rows(self) -> int:
        """How many rows at the head could go to the handler, in whole units."""
        for count, call in enumerate(islice(self.line, self._answered, None), self._answered + 1):
            if call.state != "answered":
                break
            if call.row.ends_unit:
                self._answered = count
        return self._answered

    def unit_at(self, start: int) -> list[Call]:
        """The row, or the `keep_together` group, that begins there in the line."""
        unit = []
        for call in islice(self.line, start, None):
            unit.append(call)
            if call.row.ends_unit:
                break
        return unit

    @property
    def row_seconds(self) -> float:
        """Between one answer and the next, on average. 0 until that is known."""
        answered = self.queue.answered
        return (time.monotonic() - self._began) / answered if answered else 0.0

    def commit(self, calls: list[Call], cursor: Position) -> None:
        """Their rows are done, and any before them in the line are no longer in the source."""
        count = next((n for n, call in enumerate(self.line, 1) if call is calls[-1]), 0)
        passed, self.line = self.line[:count], self.line[count:]
        self._answered = 0
        self._row_bytes -= sum(call.row.size for call in passed)
        self._forget({*passed, *calls})
        # The frontier must never lie before the cursor.
        if not count:
            self.read_again(cursor)
        elif not self.line:
            self.frontier, self.has_ended = cursor, False

    def leave_behind(self, calls: list[Call], upto: Position, is_in_line: bool) -> None:
        """They stay in the old shard, which now ends there."""
        if is_in_line:
            self.commit(calls, upto)
        else:
            self._forget(set(calls))
            self.read_again(upto)

    def _forget(self, calls: set[Call]) -> None:
        self.rows_allowed -= len(calls)
        for call in calls:
            self.calls.pop(call.place, None)
            self.queue.bytes_out += call.result.size if call.result else 0
        self.shelf.forget(call.place for call in calls)

    def results(self) -> dict[str, Result]:
        return {place: call.result for place, call in self.calls.items() if call.result}

    def save_if_due(self) -> None:
        """Those results that were already waiting at the last tick."""
        if (now := time.monotonic()) >= self.save_at:
            results, self.save_at = self.results(), now + TICK_SECONDS
            self.shelf.save({place: results[place] for place in self._unsaved & results.keys()})
            self._unsaved = set(results)

    # Emptying it.

    def close(self) -> None:
        """Read no more rows, and take back the calls that have not started."""
        if not self.is_closing:
            on_loop(self._caller.withdraw, self.queue)
            on_loop(self._caller.end_retries, self.queue)
            begun = (n for n, call in enumerate(self.line, 1) if call.state != "new")
            count = max(begun, default=0)
            del self.line[count + len(self.unit_at(count - 1)) - 1 if count else 0 :]
            self.is_closing = self.has_ended = True
            self.rows_allowed = min(self.rows_allowed, len(self.line))

    def abandon(self) -> None:
        """Do no more rows at all."""
        self.read_again(self.frontier)
        self.is_closing, self.has_ended, self.rows_allowed = True, True, 0

    def stop(self) -> None:
        """Start nothing more, and wait for the calls that are out."""
        queue = self.queue
        queue.is_stopped = True
        on_loop(self._caller.end_retries, queue)
        while queue.out:
            queue.woken.wait(TICK_SECONDS)
            queue.woken.clear()
            with suppress(Exception):
                self.save_if_due()
        if queue in self._caller.queues.copy():
            on_loop(self._caller.queues.remove, queue)

    def take_over(self, calls: list[Call]) -> None:
        """Make these calls, from the head of another window, its whole line."""

        def move() -> None:
            for call in calls:
                old, call.queue = call.queue, self.queue
                for name in ("out", "backing_off"):
                    if call in getattr(old, name):
                        getattr(old, name).remove(call)
                        getattr(self.queue, name).add(call)
                if call.state == "queued":
                    old.waiting.remove(call)
                    old.waiting.sort()
                    call.state = "new"
            self._caller.submit(calls)

        on_loop(move)
        self.line, self.calls = list(calls), {call.place: call for call in calls}
        self.has_ended, self.may_go_on = True, False
        self.first_call = calls[0].row.page.call
