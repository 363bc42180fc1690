"""The transport over RabbitMQ, and the parsing of its URLs."""

import logging
import re
import uuid
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

import pika

from fanfold_shared.model.errors import UsageError
from fanfold_shared.transport.contract import Inbox
from fanfold_shared.transport.rabbit_connection import log
from fanfold_shared.transport.rabbit_consumer import RabbitConsumer
from fanfold_shared.transport.rabbit_publisher import RabbitPublisher

LONGEST_QUEUE_NAME = 255  # bytes; AMQP's limit

HEARTBEAT_SECONDS = 10
BLOCKED_SECONDS = 30

# Only a separator before a scheme counts, so that a password may hold a comma.
_BETWEEN_URLS = re.compile(r"[,;\s]+(?=\w+://)")
_SHAPE = re.compile(
    r"""amqps?://
    ([^/?\#]*@)?                    # user and password
    ([\w.-]+|\[[0-9a-f:.]+\])       # host
    (:\d+)?
    (/[^/?\#@,;\s]*/?)?             # virtual host
    (\?[^@]*)?                      # options""",
    re.VERBOSE | re.IGNORECASE,
)


class RabbitTransport:
    """Holds one connection to publish and one to consume, each opened at its first use.

    They are separate because a broker that is short of memory stops reading from any connection
    that publishes, and acknowledgements must still get through.

    `url` is one URL, or several to try in turn. A delivery is acknowledged after `longest_hold`
    seconds even if its thread is still busy, so that the broker's consumer timeout never fires.
    """

    def __init__(self, url: str, namespace: str, *, longest_hold: float = 20.0) -> None:
        hosts = parse_hosts(url)
        self._namespace = namespace
        self._check_length("notifications@" + uuid.uuid4().hex)
        self._publisher = RabbitPublisher(hosts, namespace)
        self._consumer = RabbitConsumer(hosts, namespace, longest_hold)
        self._listeners: list[Callable[[str], None]] = []
        self._signature = uuid.uuid4().hex.encode()
        # pika logs several tracebacks for each failed attempt. A level that the user set stays.
        pika_log = logging.getLogger("pika")
        pika_log.setLevel(pika_log.level or logging.CRITICAL)

    @property
    def problem(self) -> str | None:
        return self._publisher.problem or self._consumer.problem

    def publish(self, lane: str, shard_ids: Sequence[int]) -> None:
        self._check_length(lane)
        if shard_ids:
            self._publisher.publish(lane, shard_ids)

    def inbox(self, lane: str) -> Inbox:
        self._check_length(lane)
        return self._consumer.inbox(lane)

    def leave_to_others(self, shard_id: int) -> None:
        """Nothing to do: RabbitMQ gives messages to its consumers in turn."""

    def notify(self, topic: str) -> None:
        self._publisher.notify(self._signature + b" " + topic.encode(errors="replace"))
        self._tell_listeners(topic)

    def listen(self, on_notification: Callable[[str], None]) -> None:
        self._listeners.append(on_notification)
        self._consumer.listen(self._on_notification)
        # A process that listens will also publish, so connect now to spare its first message the
        # wait.
        self._publisher.wake()

    def flush(self, timeout: float) -> bool:
        """Gives up as soon as there is a `problem`."""
        return self._publisher.flush(timeout)

    def close(self) -> None:
        self._consumer.close()
        self._publisher.close()

    def _on_notification(self, body: bytes) -> None:
        signature, signed, topic = body.partition(b" ")
        if signed and signature != self._signature:  # our own listeners were told directly
            self._tell_listeners(topic.decode(errors="replace"))

    def _tell_listeners(self, topic: str) -> None:
        for listener in self._listeners:
            try:
                listener(topic)
            except Exception:
                log.exception("A listener failed on the notification %r", topic)

    def _check_length(self, lane: str) -> None:
        queue = f"{self._namespace}.{lane}"
        if len(queue.encode()) > LONGEST_QUEUE_NAME:
            raise UsageError(
                f"The queue name {queue[:60]!r}... is over RabbitMQ's {LONGEST_QUEUE_NAME} bytes. "
                "Shorten the namespace or the job's queue."
            )


def parse_hosts(urls: str) -> list[pika.URLParameters]:
    each = _BETWEEN_URLS.split(urls.strip(",; \t\r\n"))
    return [
        _parse(url, f"Broker URL {number} of {len(each)}" if len(each) > 1 else "The broker URL")
        for number, url in enumerate(each, start=1)
    ]


def _parse(url: str, name: str) -> pika.URLParameters:
    # The errors of pika and urllib quote the URL, and so perhaps its password. None is passed on.
    malformed = UsageError(
        f"{name} is malformed. Write amqp://user:password@host:5672/vhost, or amqps:// for TLS, "
        "with commas between several. Percent-encode any / ? # @ [ ] in the password."
    )
    if not _SHAPE.fullmatch(url):
        raise malformed
    try:
        _ = urlsplit(url).port
    except ValueError:
        raise malformed from None
    try:
        host = pika.URLParameters(url)
    except OSError:
        raise UsageError(
            f"{name} names a certificate or key that cannot be read. Check its ssl_options."
        ) from None
    except (ValueError, TypeError, SyntaxError, AttributeError):
        raise UsageError(
            f"{name} has an unknown or malformed option after its '?'. "
            "Use those of pika's URLParameters, such as heartbeat or ssl_options."
        ) from None
    if host.heartbeat is None:
        host.heartbeat = HEARTBEAT_SECONDS
    if host.blocked_connection_timeout is None:
        host.blocked_connection_timeout = BLOCKED_SECONDS
    return host
