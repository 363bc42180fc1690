"""The ways in which rows leave a shard while it has calls. None of them drops a result.

A row that failed or is slow stays in the shard. The rest becomes a new one, which the same thread
claims at once and which gets the window, so that its calls stay out.
"""

import math
from functools import partial

from fanfold_shared.model.errors import ClaimLost
from fanfold_shared.runtime.consumer import leave, persistently
from fanfold_shared.runtime.node import Node
from fanfold_shared.runtime.run_cache import OpenRun
from fanfold_shared.sources import Walk
from fanfold_shared.store.core import Change
from fanfold_shared.store.registry import LockedJob
from fanfold_shared.store.work import claiming, settle, shards
from fanfold_shared.store.work.shards import Child, Claim
from fanfold_workers import endings, splitting
from fanfold_workers.calls.call import Call
from fanfold_workers.calls.stage import CallStage
from fanfold_workers.calls.window import Window
from fanfold_workers.endings import Culprit


class Handover:
    def __init__(
        self, node: Node, run: OpenRun, claim: Claim, walk: Walk, stage: CallStage, window: Window
    ) -> None:
        self.following: Claim | None = None  # the rest of the shard, once it has been cut off
        self._node, self._run, self._claim, self._walk = node, run, claim, walk
        self._stage, self._window, self._shelf = stage, window, window.shelf
        self._has_split = False

    def stop_calls(self) -> None:
        self._window.stop()
        self._stage.of_run(self._run, self._claim).report_if_idle()

    def _stop_and_save(self) -> None:
        self.stop_calls()
        persistently(self._node, partial(self._shelf.save, self._window.results()))

    def put_away(self) -> bool:
        """Before the shard is given up. True if it must now stay in this process."""
        self._stop_and_save()
        if has_kept := self._shelf.keep(self._window.results()):
            with self._node.store.statement() as connection:
                shards.pin(connection, self._claim, with_rest=False)
        return has_kept

    def put_away_after_error(self) -> None:
        try:
            self.put_away()
        except ClaimLost:
            pass
        except Exception:  # the tables are out of reach, but the shard may come back here
            self._shelf.kept |= self._window.results()

    def isolate(
        self, culprit: Culprit, error: BaseException, unit: list[Call], *, is_in_line: bool
    ) -> None:
        """Leave the calls in `unit` behind, to be tried again or set aside."""
        claim, window, shelf = self._claim, self._window, self._shelf
        results = {call.place: call.result for call in unit if call.result}
        is_alone = culprit.is_last or len(window.line) <= len(unit)
        goes_on = not (is_alone or claim.allowance.is_probing)
        if not goes_on:
            self._stop_and_save()
        has_kept = shelf.keep(results if goes_on else window.results())
        shelf.may_end_at(culprit.upto)

        def also(change: Change, rest: list[Child]) -> None:
            if rest:
                shelf.file(change, culprit.upto, results)
            for part in rest[:-1]:
                shelf.file(change, part.upto, window.results() | shelf.unclaimed)
            if has_kept:
                shards.pin(change.connection, claim, with_rest=not goes_on)
            if goes_on:
                self.following = claiming.claim_rest(change, claim)

        retry = self._run.job.options.retry
        endings.isolate(self._node, claim, self._walk, culprit, error, retry, also)
        if goes_on:
            window.leave_behind(unit, culprit.upto, is_in_line)

    def pass_slow_call(self, unit: list[Call]) -> None:
        """Shrink the shard to the slow call, which a thread of its own waits for."""
        claim, window, last = self._claim, self._window, unit[-1].row
        upto = last.page.position(last.number + 1)
        rest = Child(claim.upto, max(claim.rows_left - len(unit), 0))
        slow: list[Claim] = []

        def write(change: Change, job: LockedJob) -> None:
            shards.shrink(change, claim, upto, claim.progress.done + len(unit), [rest], "rest")
            self.following = claiming.claim_rest(change, claim)
            slow[:] = [claiming.claim_by_id(change, claim.id, claim.owner)]

        self._shelf.may_end_at(upto)
        leave(self._node, claim, write)
        aside = self._stage.new_window(self._run, slow[0])
        aside.take_over(unit)
        window.leave_behind(unit, upto, is_in_line=True)
        self._stage.hold_aside(self._run, slow[0], aside)

    def hand_on(self, following: Claim, *, is_leaving: bool) -> None:
        window = self._window
        self._shelf.ends_at(following.upto)
        if following.allowance.is_probing:  # so the other failures are not the rows' fault
            window.abandon()
        elif is_leaving or following.row.revision != self._claim.row.revision:
            window.close()
        self._stage.handed_on[following.id] = self._run, window

    # Live splits give away only rows that have not been read.

    def unread_rows(self) -> int:
        claim, window = self._claim, self._window
        if window.has_ended:
            return 0
        estimate = claim.rows_left - len(window.line)
        # Past its estimate, as inside a huge parent, a shard likely has as much again to go.
        return estimate if estimate > 0 or self._has_split else claim.progress.done

    def split(self, idle_threads: int) -> None:
        claim, window, shelf = self._claim, self._window, self._shelf
        if (rows := self.unread_rows()) < 2 or len(window.line) < len(window.calls):
            return
        waves = [(math.ceil(rows / (idle_threads + 1)), idle_threads)]
        try:
            own, *others = splitting.pieces(self._walk, window.frontier, claim.upto, rows, waves)
        except Exception:  # nothing is written yet, so the shard just goes on whole
            return
        size = claim.progress.done + len(window.line) + own.size
        self._has_split = True
        if not others:
            claim.size = size
            return
        shelf.may_end_at(own.upto)
        with settle.settling(self._node.store, claim.row.job_id, claim.row.run_id) as (change, _):
            shards.shrink(change, claim, own.upto, size, others, "split")
            moved = shelf.move(change, own.upto, [other.upto for other in others])
        shelf.ends_at(own.upto, moved)
        claim.upto, claim.size = own.upto, size
