"""One connection to RabbitMQ, and the thread that keeps it up.

That thread makes every call that waits for the broker's answer. Messages do not pass through it.
"""

import logging
import random
import re
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress

import pika
from pika.adapters.thread_safe_connection import Channel
from pika.exceptions import ChannelClosedByBroker

log = logging.getLogger("fanfold.broker")

CONNECT_SECONDS = 5.0
CLOSE_SECONDS = 1.0
FIRST_PAUSE = 0.05
LONGEST_PAUSE = 1.0
# pika.Connection has no callback for a channel that the broker closes, so the channels are checked
# this often. pika's own loop wakes at the same rate.
CHECK_SECONDS = 5.0
# How long to wait before declaring a deleted queue again. If it is back before its consumers have
# heard of the deletion, RabbitMQ 3.10 neither cancels them nor delivers to them.
AFTER_DELETION_SECONDS = 0.5


def is_private(lane: str) -> bool:
    return "@" in lane


def _describe(error: BaseException) -> str:
    """The operating system's message if there is one, without the layers that pika wraps it in."""
    text = str(error) or repr(error)
    cause = re.search(r"[Ee]rror\(-?\d+, ['\"](.*?)['\"]\)", text)
    return cause[1] if cause else text[:300]


class ManagedConnection(ABC):
    """A connection that is opened again, on the next host, whenever it is lost."""

    purpose: str

    def __init__(self, hosts: Sequence[pika.URLParameters], namespace: str) -> None:
        self._hosts = list(hosts)
        self._prefix = f"{namespace}."
        self._notification_exchange = f"{namespace}.notifications"
        self._check_every = CHECK_SECONDS
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._woken = threading.Event()
        self._closing = threading.Event()
        self._thread: threading.Thread | None = None
        self._connection: pika.Connection | None = None
        self._declaring: Channel | None = None
        self._declared: set[str] = set()
        self._declare_after = 0.0
        self._unreachable: str | None = None
        self._blocked: str | None = None
        self._refused: dict[str, str] = {}

    @abstractmethod
    def _open(self, connection: pika.Connection) -> list[Channel]:
        """Set up a new connection, and give the channels that it is useless without."""

    @abstractmethod
    def _maintain(self, connection: pika.Connection) -> None:
        """Do whatever is due. Any exception leads to a new connection."""

    @abstractmethod
    def _on_disconnect(self) -> None:
        """Drop what belonged to the lost connection. The lock is held."""

    @property
    def problem(self) -> str | None:
        with self._lock:
            return self._blocked or self._unreachable or next(iter(self._refused.values()), None)

    def wake(self) -> None:
        """Have `_maintain` called soon, connecting first if need be."""
        with self._lock:
            if self._thread is None and not self._closing.is_set():
                name = f"fanfold-{self.purpose}"
                self._thread = threading.Thread(target=self._stay_connected, name=name, daemon=True)
                self._thread.start()
        self._woken.set()

    def close(self) -> None:
        self._closing.set()
        self._woken.set()
        if self._thread and self._connection and not self._blocked:
            self._thread.join(CLOSE_SECONDS)

    def _stay_connected(self) -> None:
        pause = FIRST_PAUSE
        while not self._closing.is_set():
            began = time.monotonic()
            failures = []
            for host in list(self._hosts):
                try:
                    self._serve(host)
                    return
                except Exception as error:
                    failures.append(f"{host.host}:{host.port}: {_describe(error)}")
                    self._hosts.append(self._hosts.pop(0))
                if self._closing.is_set():
                    return
            self._report_unreachable(self._problem_of("; ".join(failures)))
            lasted = time.monotonic() - began > LONGEST_PAUSE
            pause = FIRST_PAUSE if lasted else min(2 * pause, LONGEST_PAUSE)
            self._closing.wait(random.uniform(pause / 2, pause))

    def _problem_of(self, failures: str) -> str:
        if "ACCESS_REFUSED" not in failures and "NOT_ALLOWED" not in failures:
            return f"The broker is unreachable ({failures})"
        return (
            f"The broker refuses this user ({failures}). Check its password, and let it configure, "
            f"write and read {self._prefix}*, and write to amq.default"
        )

    def _serve(self, host: pika.URLParameters) -> None:
        """Use one connection until we close, or raise why it ended."""
        ended = threading.Event()
        reasons: list[Exception] = []

        def on_close(_connection: object, reason: Exception) -> None:
            reasons.append(reason)
            ended.set()
            self._woken.set()

        connection = pika.Connection(host, on_close_callback=on_close, timeout=CONNECT_SECONDS)
        try:
            channels = self._open(connection)
            with self._lock:
                self._connection = connection
                level = logging.INFO if self._unreachable else logging.DEBUG
                self._unreachable = None
            log.log(level, "Connected to %s:%s for %s", host.host, host.port, self.purpose)
            while True:
                self._woken.clear()
                last_round = self._closing.is_set()
                if connection.is_closed or any(channel.is_closed for channel in channels):
                    # pika tells only its inner channel why the broker closed it.
                    reasons.extend(filter(None, (it._channel._closing_reason for it in channels)))
                    raise reasons[0] if reasons else ConnectionError("it closed the channel")
                self._maintain(connection)
                if last_round:
                    return
                self._woken.wait(LONGEST_PAUSE if self._refused else self._check_every)
        finally:
            with self._lock:
                self._connection = self._declaring = self._blocked = None
                self._declared.clear()
                self._on_disconnect()
            # Called from any thread but its own, pika's close sleeps 50 ms for each channel.
            with suppress(Exception):
                connection.add_callback_threadsafe(connection.close)
                ended.wait(CLOSE_SECONDS)
            connection.abort(timeout=CLOSE_SECONDS)

    def _report_unreachable(self, problem: str) -> None:
        with self._lock:
            if not self._unreachable:
                log.warning("%s. Trying again for %s until it answers.", problem, self.purpose)
            self._unreachable = problem
            self._changed.notify_all()

    def _note_deleted(self, lane: str) -> None:
        self._declared.discard(lane)
        self._declare_after = time.monotonic() + AFTER_DELETION_SECONDS

    def _side_channel(self, connection: pika.Connection) -> Channel:
        """The channel for declaring and deleting queues.

        The broker closes a channel when it refuses a request. This one carries no messages, so one
        refused queue does not disturb the other lanes.
        """
        if self._declaring is None or self._declaring.is_closed:
            self._declaring = connection.channel()
        return self._declaring

    def _declare(self, connection: pika.Connection, lane: str) -> bool:
        """Declare the lane's queue if need be, and say whether the broker allowed it."""
        if lane in self._declared:
            return True
        self._closing.wait(self._declare_after - time.monotonic())
        queue, private = self._prefix + lane, is_private(lane)
        try:
            self._side_channel(connection).queue_declare(
                queue,
                durable=not private,
                exclusive=private,
                auto_delete=private,
                arguments={"x-queue-type": "classic" if private else "quorum"},
            )
        except ChannelClosedByBroker as refusal:
            problem = f"The broker refuses the queue {queue} ({refusal.reply_text})"
            with self._lock:
                if lane not in self._refused:
                    log.warning("%s. Trying again until it agrees.", problem)
                self._refused[lane] = problem
                self._changed.notify_all()
            return False
        with self._lock:
            self._refused.pop(lane, None)
            if not private:  # the broker deletes a private queue when its consumer leaves
                self._declared.add(lane)
        return True
