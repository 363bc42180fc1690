"""The connection that sends messages and notifications."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, takewhile
from typing import Any, NamedTuple

import pika
from pika.adapters.thread_safe_connection import Channel
from pika.spec import Basic

from fanfold_shared.transport.rabbit_connection import (
    CLOSE_SECONDS,
    FIRST_PAUSE,
    LONGEST_PAUSE,
    ManagedConnection,
    is_private,
    log,
)

# The most messages of one lane, or notifications, that wait to be sent. Any more are dropped, and
# polling finds their shards.
MOST_WAITING = 10_000
MOST_UNCONFIRMED = 1_000
CONFIRM_SECONDS = 10.0


class Sent(NamedTuple):
    lane: str
    shard_id: int
    at: float


class RabbitPublisher(ManagedConnection):
    """Callers add to a backlog, and pika's own thread sends it, so no caller ever waits."""

    purpose = "publishing"

    def __init__(self, hosts: Sequence[pika.URLParameters], namespace: str) -> None:
        super().__init__(hosts, namespace)
        # Dicts serve as sets that keep their order.
        self._backlog: dict[str, dict[int, None]] = {}
        self._notifications: dict[bytes, None] = {}
        self._unconfirmed: dict[int, Sent] = {}
        self._unblocked_at = 0.0
        self._last_number = 0
        self._dropped = False
        self._pause = 0.0  # before messages that the broker turned down are sent again
        self._send_is_due = False
        self._message_channel: Channel | None = None
        self._notification_channel: Channel | None = None

    def publish(self, lane: str, shard_ids: Iterable[int]) -> None:
        with self._lock:
            self._add_to_backlog(lane, shard_ids)
            self._send_soon()

    def notify(self, body: bytes) -> None:
        with self._lock:
            if len(self._notifications) < MOST_WAITING:
                self._notifications[body] = None
            self._send_soon()

    def flush(self, timeout: float) -> bool:
        with self._lock:
            self._changed.wait_for(lambda: self._is_idle() or self.problem, timeout)
            if not self._is_idle():
                return False
            dropped, self._dropped = self._dropped, False
            return not dropped

    def close(self) -> None:
        if not self._closing.is_set():
            self.flush(CLOSE_SECONDS)
        super().close()

    def _is_idle(self) -> bool:
        return not (self._backlog or self._unconfirmed or self._notifications)

    def _add_to_backlog(self, lane: str, shard_ids: Iterable[int]) -> None:
        waiting = self._backlog.get(lane, {})
        for shard_id in shard_ids:
            if len(waiting) < MOST_WAITING:
                waiting[shard_id] = None
            elif shard_id not in waiting:
                self._dropped = True
        if waiting:
            self._backlog[lane] = waiting

    def _send_soon(self) -> None:
        if self._thread is None:
            self.wake()
        elif self._connection and not self._send_is_due:
            self._send_is_due = True
            with suppress(Exception):  # pika raises whatever closed the connection
                self._connection.add_callback_threadsafe(partial(self._send, self._connection))

    def _send(self, connection: pika.Connection) -> None:
        """Runs on pika's I/O thread, where publishing never waits."""
        with self._lock:
            if connection is not self._connection:
                return
            self._send_is_due = False
            messages, notifications = self._message_channel, self._notification_channel
            if not (messages and messages.is_open and notifications and notifications.is_open):
                self.wake()
            elif not self._blocked:
                for lane in list(self._backlog):
                    if is_private(lane) or lane in self._declared:
                        self._send_messages(messages, lane)
                    elif lane not in self._refused:
                        self.wake()
                for body in self._notifications:
                    notifications.basic_publish(self._notification_exchange, "", body)
                self._notifications.clear()
                if self._is_idle():
                    self._changed.notify_all()

    def _send_messages(self, channel: Channel, lane: str) -> None:
        waiting = self._backlog[lane]
        for shard_id in list(islice(waiting, MOST_UNCONFIRMED - len(self._unconfirmed))):
            # A private lane with no queue has lost its process: there is nobody to tell.
            channel.basic_publish(
                "", self._prefix + lane, b"%d" % shard_id, mandatory=not is_private(lane)
            )
            self._last_number += 1
            self._unconfirmed[self._last_number] = Sent(lane, shard_id, time.monotonic())
            del waiting[shard_id]
        if not waiting:
            del self._backlog[lane]

    def _on_confirm(self, channel: Channel, frame: Any) -> None:
        answer = frame.method
        with self._lock:
            if channel is not self._message_channel:
                return
            numbers = [answer.delivery_tag]
            if answer.multiple:
                numbers = list(takewhile(lambda n: n <= answer.delivery_tag, self._unconfirmed))
            messages = [self._unconfirmed.pop(n) for n in numbers if n in self._unconfirmed]
            if isinstance(answer, Basic.Nack):
                # The queue is full, has no leader, or is still being made for another connection.
                for lane, shard_id, _ in messages:
                    if not is_private(lane):
                        self._declared.discard(lane)
                        self._add_to_backlog(lane, [shard_id])
                self._pause = self._pause or FIRST_PAUSE / 4
            else:
                self._pause = 0.0
            if self._backlog:
                self._send_soon()
            elif self._is_idle():
                self._changed.notify_all()

    def _on_return(self, _channel: Channel, method: Any, _properties: object, body: bytes) -> None:
        """The queue is gone. The confirm that follows has it declared, and the message resent."""
        lane = method.routing_key.removeprefix(self._prefix)
        with self._lock:
            self._note_deleted(lane)
            self._add_to_backlog(lane, [int(body)])

    def _on_blocked(self, connection: pika.Connection, frame: Any) -> None:
        with self._lock:
            if connection is self._connection:
                self._blocked = f"The broker has blocked publishers ({frame.method.reason})"
                log.warning("%s. Messages wait until it lets them through.", self._blocked)
                self._changed.notify_all()

    def _on_unblocked(self, connection: pika.Connection, _frame: object) -> None:
        with self._lock:
            if connection is self._connection:
                self._blocked = None
                self._unblocked_at = time.monotonic()
                log.info("The broker accepts messages again")
                self.wake()

    def _open(self, connection: pika.Connection) -> list[Channel]:
        connection.add_on_connection_blocked_callback(self._on_blocked)
        connection.add_on_connection_unblocked_callback(self._on_unblocked)
        self._message_channel = messages = connection.channel()
        messages.add_on_return_callback(self._on_return)
        messages.confirm_delivery(partial(self._on_confirm, messages))
        # Notifications have a channel of their own, to be spared the confirms.
        self._notification_channel = notifications = connection.channel()
        notifications.exchange_declare(self._notification_exchange, "fanout")
        return [messages, notifications]

    def _maintain(self, connection: pika.Connection) -> None:
        if pause := self._pause:
            self._pause = min(2 * pause, LONGEST_PAUSE)
            self._closing.wait(pause)
        with self._lock:
            self._check_confirms()
            # A blocked connection would not answer a declaration.
            lanes = (
                [] if self._blocked else [each for each in self._backlog if not is_private(each)]
            )
        for lane in lanes:
            self._declare(connection, lane)
        with self._lock:
            if self._backlog or self._notifications:
                self._send_soon()

    def _check_confirms(self) -> None:
        """Raise if a message is long unconfirmed, so that a new connection sends it again.

        That happens when a queue has no leader: it then neither confirms nor refuses.
        """
        oldest = next(iter(self._unconfirmed.values()), None)
        if oldest is None or self._blocked:
            return
        if time.monotonic() - max(oldest.at, self._unblocked_at) > CONFIRM_SECONDS:
            raise TimeoutError(f"{self._prefix}{oldest.lane} confirms no messages")

    def _on_disconnect(self) -> None:
        for lane, shard_id, _ in self._unconfirmed.values():
            self._add_to_backlog(lane, [shard_id])
        self._unconfirmed.clear()
        self._last_number = 0
        self._send_is_due = False
        self._message_channel = self._notification_channel = None
