"""The connection that receives messages and notifications."""

import re
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pika
from pika.adapters.thread_safe_connection import Channel

from fanfold_shared.transport.rabbit_connection import CHECK_SECONDS, ManagedConnection, log

MOST_QUEUED_NOTIFICATIONS = 100
SUBSCRIBE_SECONDS = 5.0
_INTEGER = re.compile(rb"-?[0-9]{1,19}")


def _shard_id(body: bytes) -> int | None:
    if _INTEGER.fullmatch(body) and -(2**63) <= int(body) < 2**63:
        return int(body)
    return None


@dataclass
class Delivery:
    channel: Channel
    number: int
    shard_id: int
    taken_at: float | None = None

    def settle(self) -> None:
        """Acknowledge it if it was taken, and hand it back if not."""
        with suppress(Exception):  # pika raises whatever closed the connection
            if self.taken_at is None:
                self.channel.basic_reject(self.number, requeue=True)
            else:
                self.channel.basic_ack(self.number)


class RabbitInbox:
    """A consumer with a prefetch of one: until it acknowledges, it is sent nothing more."""

    def __init__(
        self, lane: str, lock: threading.RLock, wake_connection: Callable[[], None]
    ) -> None:
        self.lane = lane
        self.changed = threading.Condition(lock)
        self.consumer_tag: str | None = None
        self.delivery: Delivery | None = None
        self.waiting = False
        self.has_stepped_aside = False
        self.closed = False
        self._wake_connection = wake_connection

    def take(self, timeout: float | None = None) -> int | None:
        with self.changed:
            if self.closed:
                return None
            if self.delivery and self.delivery.taken_at is not None:
                self.delivery.settle()
                self.delivery = None
            if self.consumer_tag is None:
                self._wake_connection()
            self.waiting = True
            try:
                if not self.changed.wait_for(lambda: self.delivery or self.closed, timeout):
                    raise TimeoutError
            finally:
                self.waiting = False
            if self.closed or self.delivery is None:
                return None
            self.delivery.taken_at = time.monotonic()
            return self.delivery.shard_id

    def step_aside(self) -> None:
        """Unsubscribe until the next `take`. That also replaces a consumer that the broker lost."""
        with self.changed:
            # While its last delivery is unacknowledged, the broker sends it nothing anyway.
            if self.delivery is None or self.delivery.taken_at is None:
                self.has_stepped_aside = True
                self._wake_connection()

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify_all()
            if self.consumer_tag or self.delivery:
                self._wake_connection()

    def wants_to_subscribe(self) -> bool:
        return self.waiting and not (self.closed or self.consumer_tag or self.delivery)

    def took_before(self, moment: float) -> bool:
        taken_at = self.delivery.taken_at if self.delivery else None
        return taken_at is not None and taken_at < moment


class RabbitConsumer(ManagedConnection):
    purpose = "consuming"

    def __init__(
        self, hosts: Sequence[pika.URLParameters], namespace: str, longest_hold: float
    ) -> None:
        super().__init__(hosts, namespace)
        self._longest_hold = longest_hold
        self._check_every = min(CHECK_SECONDS, longest_hold / 4)
        self._inboxes: list[RabbitInbox] = []
        self._on_notification: Callable[[bytes], None] | None = None
        self._notification_tag: str | None = None
        self._silent_lanes: set[str] = set()
        self._channel: Channel

    def inbox(self, lane: str) -> RabbitInbox:
        with self._lock:
            inbox = RabbitInbox(lane, self._lock, self.wake)
            inbox.closed = self._closing.is_set()
            self._inboxes.append(inbox)
            return inbox

    def listen(self, on_notification: Callable[[bytes], None]) -> None:
        self._on_notification = on_notification
        self.wake()

    def close(self) -> None:
        with self._lock:
            self._closing.set()
            for inbox in self._inboxes:
                inbox.close()
        super().close()

    def _open(self, connection: pika.Connection) -> list[Channel]:
        self._channel = connection.channel()
        self._channel.basic_qos(prefetch_count=1)  # for each consumer, not for the channel
        self._channel.add_on_cancel_callback(self._on_cancel)
        self._channel.exchange_declare(self._notification_exchange, "fanout")
        return [self._channel]

    def _maintain(self, connection: pika.Connection) -> None:
        if self._on_notification and not self._notification_tag:
            self._subscribe_to_notifications(self._on_notification)
        for inbox in list(self._inboxes):
            self._release_if_due(inbox)
        refused: set[str] = set()
        for inbox in list(self._inboxes):
            with self._lock:
                if inbox.lane in refused or not inbox.wants_to_subscribe():
                    continue
            if self._declare(connection, inbox.lane):
                self._subscribe(connection, inbox)
            else:
                refused.add(inbox.lane)
        with self._lock:
            self._refused = {lane: why for lane, why in self._refused.items() if lane in refused}

    def _on_disconnect(self) -> None:
        self._notification_tag = None
        for inbox in self._inboxes:
            inbox.consumer_tag = inbox.delivery = None

    def _subscribe_to_notifications(self, on_notification: Callable[[bytes], None]) -> None:
        self._notification_tag = tag = uuid.uuid4().hex
        queue = f"{self._notification_exchange}@{tag}"
        arguments = {"x-queue-type": "classic", "x-max-length": MOST_QUEUED_NOTIFICATIONS}
        self._channel.queue_declare(queue, exclusive=True, auto_delete=True, arguments=arguments)
        self._channel.queue_bind(queue, self._notification_exchange)
        self._channel.basic_consume(
            queue,
            lambda _channel, _method, _properties, body: on_notification(body),
            auto_ack=True,
            consumer_tag=tag,
        )

    def _subscribe(self, connection: pika.Connection, inbox: RabbitInbox) -> None:
        # The tag is ours to choose, since a delivery may come before this call returns.
        inbox.consumer_tag = tag = uuid.uuid4().hex
        try:
            self._channel.basic_consume(
                self._prefix + inbox.lane,
                partial(self._on_delivery, inbox),
                consumer_tag=tag,
                timeout=SUBSCRIBE_SECONDS,
            )
        except TimeoutError:
            self._replace_if_silent_again(connection, inbox.lane)
            raise
        self._silent_lanes.discard(inbox.lane)

    def _replace_if_silent_again(self, connection: pika.Connection, lane: str) -> None:
        """Delete the lane's queue if subscribing to it has timed out twice in a row.

        A quorum queue whose broker died just after creating it never elects a leader, and deleting
        it is the only cure. Its messages are lost, but polling finds their shards.
        """
        if lane not in self._silent_lanes:
            self._silent_lanes.add(lane)
            return
        self._silent_lanes.remove(lane)
        log.warning("The queue %s%s does not answer. Replacing it.", self._prefix, lane)
        self._side_channel(connection).queue_delete(self._prefix + lane)

    def _release_if_due(self, inbox: RabbitInbox) -> None:
        """Unsubscribe an inbox that is closed, or whose thread is busy for long or with other work.

        The cancel comes first: settling a delivery would have the broker send the next.
        """
        with self._lock:
            closed = inbox.closed
            has_long_held = inbox.took_before(time.monotonic() - self._longest_hold)
            if not (closed or has_long_held or inbox.has_stepped_aside):
                return
            inbox.has_stepped_aside = False
            held, inbox.delivery = inbox.delivery, None
            tag = inbox.consumer_tag
        if tag:
            self._channel.basic_cancel(tag)
        with self._lock:
            for delivery in filter(None, (held, inbox.delivery)):
                delivery.settle()
            inbox.consumer_tag = inbox.delivery = None
            if closed:
                self._inboxes.remove(inbox)
            # With no consumer left, we would not be told if the queue were deleted.
            self._declared.discard(inbox.lane)

    def _on_delivery(
        self, inbox: RabbitInbox, channel: Channel, method: Any, _properties: object, body: bytes
    ) -> None:
        shard_id = _shard_id(body)
        if shard_id is None:
            log.warning("Dropped a message on %s that is no shard's id: %r", inbox.lane, body[:40])
            channel.basic_ack(method.delivery_tag)
            return
        delivery = Delivery(channel, method.delivery_tag, shard_id)
        with self._lock:
            if method.consumer_tag == inbox.consumer_tag:
                inbox.delivery = delivery
                inbox.changed.notify()
            else:
                delivery.settle()

    def _on_cancel(self, frame: Any) -> None:
        """The broker ended a subscription, as it does when a queue is deleted."""
        tag = frame.method.consumer_tag
        with self._lock:
            if tag == self._notification_tag:
                self._notification_tag = None
            for inbox in self._inboxes:
                if inbox.consumer_tag == tag:
                    inbox.consumer_tag = None
                    self._note_deleted(inbox.lane)
        self.wake()
