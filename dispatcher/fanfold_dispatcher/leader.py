"""The election among tickers. The lease only saves work: all that a leader does is safe twice."""

import logging
import random
from collections.abc import Callable

from fanfold_dispatcher.alerter import Alerter
from fanfold_dispatcher.cleaner import Cleaner
from fanfold_dispatcher.sweeper import Sweeper
from fanfold_dispatcher.ticker import CodeTicker, Ticker
from fanfold_shared.runtime.loop import Loop
from fanfold_shared.runtime.node import RENEW_SECONDS, Node
from fanfold_shared.store import leases, live_code
from fanfold_shared.store.core import NODES, RESIGNED, WAKE

log = logging.getLogger("fanfold")
_BID_SECONDS = 0.5
_DEFINITIONS_SECONDS = 60.0  # in case word of a process that left was lost
_REST_SECONDS = 0.05  # a burst of triggers must not become a burst of polls


class Leader:
    """Bids for the lease, and does its duties while it holds it."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._sweeper = Sweeper(node)
        self.is_leading = False
        self._election = Loop("election", self._bid)
        self._duties = [
            self._duty("ticker", Ticker(node).one_pass),
            self._duty("sweeper", self._sweeper.sweep),
            self._duty("alerter", Alerter(node).one_pass),
            self._duty("cleaner", Cleaner(node).one_pass),
        ]
        self._definitions = self._duty("keeper of definitions", self._restore_definitions)
        # Schedules that need their code are fired wherever it is, since the leader may lack it.
        self._own_schedules = Loop(
            "ticker of schedules in code", CodeTicker(node).one_pass, _REST_SECONDS
        )
        self.loops = [self._election, *self._duties, self._definitions, self._own_schedules]
        node.store.transport.listen(self._on_notification)

    def _duty(self, name: str, one_pass: Callable[[], float]) -> Loop:
        return Loop(name, lambda: one_pass() if self.is_leading else None, _REST_SECONDS)

    def _on_notification(self, topic: str) -> None:
        if topic == RESIGNED:
            self._election.wake()
        elif topic == NODES:
            self._definitions.wake()
        elif topic == WAKE:
            self._own_schedules.wake()
            if self.is_leading:
                self._wake_duties()

    def _restore_definitions(self) -> float:
        live_code.restore_definitions(self._node.store)
        return _DEFINITIONS_SECONDS

    def _wake_duties(self) -> None:
        for duty in self._duties:
            duty.wake()

    def _bid(self) -> float:
        node = self._node
        if not node.joined.wait(_BID_SECONDS):
            return 0
        was_leading, self.is_leading = self.is_leading, leases.lead(node.store, node.id)
        if self.is_leading != was_leading:
            log.info("This ticker %s", "leads" if self.is_leading else "no longer leads")
        if not self.is_leading:
            return _BID_SECONDS * random.uniform(0.8, 1)
        if self._sweeper.find_dead() or not was_leading:
            self._wake_duties()
            self._definitions.wake()
        return RENEW_SECONDS

    def resign(self) -> None:
        if self.is_leading:
            leases.resign(self._node.store, self._node.id)
