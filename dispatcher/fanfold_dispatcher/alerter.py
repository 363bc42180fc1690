"""Delivers alerts to the log, the app's hooks, its webhook and its chats, at least once each."""

import html
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import wait
from datetime import UTC, datetime
from functools import partial
from typing import NamedTuple

from fanfold_dispatcher import chat
from fanfold_shared.model.alert import Alert
from fanfold_shared.model.error_text import in_words
from fanfold_shared.runtime.loop import in_background
from fanfold_shared.runtime.node import Node
from fanfold_shared.store import alerts
from fanfold_shared.store.work import stalls

log = logging.getLogger("fanfold")
_PASS_SECONDS = 2.0
_STALL_CHECKS = 10  # how many times to look for stalled runs in each `stall_seconds`
_ATTEMPTS = 20  # with the backoff, the last attempt comes after about two hours
_LONGEST_RETRY_SECONDS = 600
_WEBHOOK_SECONDS = 10
_RECEIVER_SECONDS = 30
_MERGE_ABOVE = 10  # more alerts of one kind than this, due together, are sent as one

Receiver = Callable[[Alert], object]


class Delivery(NamedTuple):
    row: alerts.DueAlert
    alert: Alert
    reached: list[str]  # the receivers that have it


class Alerter:
    def __init__(self, node: Node, only_job: str | None = None) -> None:
        self._store = node.store
        self._deployment = node.deployment
        self._only_job = only_job
        self._check_stalls_at = 0.0
        self._chats = chat.receivers(node.deployment.settings)

    def one_pass(self) -> float:
        """Raise alerts for stalled runs and send what is due. Return the seconds until the next."""
        stall_seconds = self._deployment.settings.stall_seconds
        if time.monotonic() >= self._check_stalls_at:
            self._check_stalls_at = time.monotonic() + stall_seconds / _STALL_CHECKS
            stalls.report(self._store, stall_seconds)
        alike = defaultdict(list)
        for row in alerts.due(self._store, self._only_job):
            alike[row.kind, frozenset(row.reached or ())].append(row)
        taken = [
            self._take(together)
            for rows in alike.values()
            for together in ([rows] if len(rows) > _MERGE_ABOVE else [[row] for row in rows])
        ]
        if deliveries := [delivery for delivery in taken if delivery]:
            self._deliver(deliveries)
        return _PASS_SECONDS

    def _take(self, rows: list[alerts.DueAlert]) -> Delivery | None:
        """Claim the alerts and merge them into one. None if another process claimed them first."""
        first = rows[0]
        repeats = sum(row.repeats + 1 for row in rows) - 1
        retry_in = min(2.0**first.attempts, _LONGEST_RETRY_SECONDS)
        if not alerts.take(self._store, rows, repeats, retry_in):
            return None
        alert = Alert(
            **{name: getattr(first, name) for name in ("id", "namespace", "kind", "job", "run_id")},
            message=first.message,
            repeats=repeats,
            raised_at=datetime.fromtimestamp(first.created_at, UTC),
        )
        return Delivery(first, alert, list(first.reached or ()))

    def _deliver(self, deliveries: list[Delivery]) -> None:
        """Call each receiver on its own thread, so that one that hangs does not block the rest."""
        receivers = self._receivers()
        calls = {
            in_background(partial(_tell, name, receive, deliveries), "alert"): name
            for name, receive in receivers.items()
        }
        for call in wait(calls, _RECEIVER_SECONDS).not_done:
            log.warning("Alerts wait for %s, which has not returned", calls[call])
        for row, _, reached in deliveries:
            is_over = receivers.keys() <= set(reached) or row.attempts + 1 >= _ATTEMPTS
            alerts.note_reached(self._store, row, reached.copy(), is_over=is_over)

    def _receivers(self) -> dict[str, Receiver]:
        hooks = self._deployment.alert_hooks
        receivers = {f"hook {number}": hook for number, hook in enumerate(hooks, 1)}
        receivers["the log"] = _log
        if self._deployment.settings.alert_webhook:
            receivers["the webhook"] = self._post
        return receivers | self._chats

    def _post(self, alert: Alert) -> None:
        import httpx

        # Chat services show `text`, and would read <...> in it as a mention or a link.
        body = alert.model_dump(mode="json") | {"text": html.escape(str(alert), quote=False)}
        url = self._deployment.settings.alert_webhook or ""
        # A webhook's URL is its secret. httpx puts it in its log and in its errors.
        logging.getLogger("httpx").setLevel(logging.WARNING)
        try:
            status = httpx.post(url, json=body, timeout=_WEBHOOK_SECONDS).status_code
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise ConnectionError(type(error).__name__) from None
        if not httpx.codes.is_success(status):
            raise ConnectionError(f"it answered with status {status}")


def _tell(name: str, receive: Receiver, deliveries: list[Delivery]) -> None:
    for _, alert, reached in deliveries:
        try:
            if name not in reached:
                receive(alert)
                reached.append(name)
        except Exception as error:
            log.warning("Alert %d did not reach %s: %s", alert.id, name, in_words(error))


def _log(alert: Alert) -> None:
    log.error("Alert: %s", alert, extra={"job": alert.job, "run": alert.run_id})
