"""Makes one run's calls in this process. Its methods run on the event loop's thread."""

import asyncio
import heapq
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from itertools import count
from typing import Any

from fanfold_shared.model.error_text import summary_of
from fanfold_shared.model.errors import Postponed, UsageError
from fanfold_shared.model.jobs import Job
from fanfold_shared.model.retry import Permanent, RetryAfter
from fanfold_workers import failure
from fanfold_workers.calls import running
from fanfold_workers.calls.call import Call, Queue
from fanfold_workers.calls.meter import Meter
from fanfold_workers.calls.results import Result

log = logging.getLogger("fanfold")
MOST_BYTES = 64 * 1024 * 1024  # of a run's results in one process, and as much again of its rows
LONGEST_WAIT_SECONDS = 2.0  # a longer rest or backoff is spent without a thread
# After so many failures in a row it may be an outage, which only the tables can tell. So failures
# go there at once, and each shard makes one call at a time.
_DOUBTFUL_FAILURES = 10
_CHANGED_OBJECT = (
    "The function given to map() changed its ORM object, which is a copy that is never saved. "
    "Return the new value, and set it in the handler."
)


def _is_changed_object(item: Any) -> bool:
    return hasattr(type(item), "_sa_class_manager") and item._sa_instance_state.modified


class Caller:
    def __init__(
        self, job: Job, tell_of_rest: Callable[[float, float], None], clean_up: Callable[[], None]
    ) -> None:
        self.meter = Meter(time.monotonic())
        self.meter.most = running.most_tasks()
        self.share = 0.0  # of `.map(concurrency=)`
        self.queues: deque[Queue] = deque()
        self._job = job
        self._tell_of_rest = tell_of_rest
        self._clean_up = clean_up
        self._told_until = 0.0
        self._loop = running.event_loop()
        self._is_watching = False
        self._turns = count()
        self._timer: asyncio.TimerHandle | None = None
        self._result_bytes = 0.0  # the recent mean

    @property
    def suspects_outage(self) -> bool:
        return self.meter.failures_in_a_row >= _DOUBTFUL_FAILURES

    def submit(self, calls: Iterable[Call]) -> None:
        for call in calls:
            if call.state == "new":
                call.turn = next(self._turns)
                self._enqueue(call)
        self.start_calls()

    def hurry(self, calls: Iterable[Call]) -> None:
        """The cursor waits for these, so they start even when others may not."""
        for call in calls:
            call.is_urgent, call.turn = True, -1
            if call.state == "new":
                self._enqueue(call)
        for queue in self.queues:
            heapq.heapify(queue.waiting)
        self.start_calls()

    def withdraw(self, queue: Queue) -> None:
        """Take back its calls that have not started."""
        for call in queue.waiting:
            call.state, call.is_urgent = "new", False
        queue.waiting.clear()

    def end_retries(self, queue: Queue) -> None:
        queue.retries_in_place = False
        for call in list(queue.backing_off):
            self._after_backoff(call)

    def set_share(self, share: float) -> None:
        self.share = share
        self.start_calls()

    def let_go_if_idle(self) -> bool:
        self.share = self.share if self.queues else 0
        return not self.queues

    def _enqueue(self, call: Call) -> None:
        call.state = "queued"
        heapq.heappush(call.queue.waiting, call)

    def start_calls(self) -> None:
        now = time.monotonic()
        while queue := self._next_queue():
            if wait := self.meter.wait_to_start(now, self.share):
                return None if wait == math.inf else self._start_later(wait)
            self._start(heapq.heappop(queue.waiting), now)
        return None

    def _start_later(self, seconds: float) -> None:
        def start() -> None:
            self._timer = None
            self.start_calls()

        # The pace may rise before a long wait is over.
        self._timer = self._timer or self._loop.call_later(min(seconds, 0.25), start)

    def _next_queue(self) -> Queue | None:
        """The shards take turns. The one returned stays first until it has started a call."""
        queues = self.queues
        for _ in range(len(queues)):
            queue = queues[0]
            if queue.waiting and queue.started < queue.booked and not queue.is_stopped:
                coming = (len(queue.out) + 1) * self._result_bytes
                has_room = (queue.bytes_in - queue.bytes_out + coming) * len(queues) < MOST_BYTES
                if (has_room and not self.suspects_outage) or queue.waiting[0].is_urgent:
                    return queue
            queues.rotate()
        return None

    def _start(self, call: Call, now: float) -> None:
        queue, call.state, call.began = call.queue, "out", now
        queue.out.add(call)
        queue.started += 1
        if len(queue.waiting) == queue.low_water or queue.started == queue.booked:
            queue.woken.set()
        self.queues.rotate()
        self.meter.started(now)
        call.task = self._loop.create_task(self._make(call, now), context=queue.context.copy())
        if not self._is_watching:
            self._cancel_overdue()

    def _cancel_overdue(self) -> None:
        """One timer for all calls, since a timer for each is slow."""
        timeout, now = self._job.timeout or math.inf, time.monotonic()
        out = [call for queue in self.queues for call in queue.out]
        for call in out:
            # A task that is cancelled before its first step would never report its end.
            if now - call.began > timeout and call.task and call.is_running:
                call.task.cancel()
        if is_watching := bool(out):
            self._loop.call_later(min(timeout / 10, 1), self._cancel_overdue)
        self._is_watching = is_watching

    async def _make(self, call: Call, began: float) -> None:
        page, ctx, number, fingerprint, _, _ = call.row
        call.is_running = True
        try:
            assert page.call
            function, is_async, _ = page.call
            item = page.items[number]
            was_changed = _is_changed_object(item)  # as by a listener, when it was loaded
            try:
                if is_async:
                    value = await function(item, ctx)
                else:
                    self.meter.most = min(self.meter.most, running.MOST_THREADS)
                    value = await running.on_thread(function, (item, ctx), self._clean_up)
            finally:
                if not was_changed and _is_changed_object(item):
                    raise UsageError(_CHANGED_OBJECT)
            result = Result.of(value, fingerprint)
        except RetryAfter as error:
            self._after_refusal(call, error.seconds * self._job.rests_as_asked)
        except GeneratorExit:  # the interpreter is ending
            raise
        except BaseException as error:
            self._after_failure(call, self._explained(error, began), began)
        else:
            self.meter.answered(began, time.monotonic())
            self._result_bytes = max(result.size, 0.99 * self._result_bytes)
            call.queue.bytes_in += result.size
            call.queue.answered += 1
            call.result, call.state = result, "answered"
        queue = call.queue  # only now, since a call can move to another while it is out
        queue.out.discard(call)
        call.task, call.is_running = None, False
        self.start_calls()
        if not queue.out:
            queue.woken.set()

    def _explained(self, error: BaseException, began: float) -> BaseException:
        timeout = self._job.timeout or math.inf
        if not isinstance(error, asyncio.CancelledError) or time.monotonic() - began < timeout:
            return error
        late = TimeoutError(f"The call took longer than its timeout of {timeout:g} s.")
        return late.with_traceback(error.__traceback__)

    def _after_refusal(self, call: Call, seconds: float) -> None:
        now = time.monotonic()
        self.meter.refused(call.began, now, seconds)
        self._enqueue(call)
        if seconds and now + 0.9 * seconds > self._told_until:
            self._told_until = now + seconds
            self._tell_of_rest(call.began, now + seconds)

    def _after_failure(self, call: Call, error: BaseException, began: float) -> None:
        if isinstance(error, Permanent):  # the service is well, and has judged the row
            self.meter.answered(began, time.monotonic(), is_success=False)
        else:
            self.meter.failed(time.monotonic(), is_timeout=failure.is_from_network(error))
        call.error, call.attempts = error, call.attempts + 1
        wait = failure.retry_in(error, call.attempts, self._job.options.retry)
        self.meter.counts.retries += wait is not None
        is_lasting = wait is None or wait > LONGEST_WAIT_SECONDS
        if is_lasting or isinstance(error, UsageError | Postponed) or not self._may_retry(call):
            call.state = "failed"
            call.queue.woken.set()
            return
        label, said = call.row.page.label(call.row.number), summary_of(error)
        extra = {"job": self._job.name}
        log.warning("The call for row %s failed, and is made again: %s", label, said, extra=extra)
        call.state = "backing_off"
        call.queue.backing_off.add(call)
        self._loop.call_later(wait or 0, self._after_backoff, call)

    def _may_retry(self, call: Call) -> bool:
        return call.queue.retries_in_place and not self.suspects_outage

    def _after_backoff(self, call: Call) -> None:
        if call.state != "backing_off":
            return
        call.queue.backing_off.remove(call)
        if self._may_retry(call):
            self._enqueue(call)
            self.start_calls()
        else:
            call.state = "failed"
            call.queue.woken.set()
