import queue
import threading
from contextlib import ExitStack

import pika
import pytest

from fanfold_shared.transport.rabbit import RabbitTransport
from tests.proxy import Proxy

LANE = "work.default"


class Taker:
    """Calls an inbox's `take` on another thread, each time that it is asked to."""

    def __init__(self, transport, lane=LANE):
        self.inbox = transport.inbox(lane)
        self._taken = queue.SimpleQueue()

    def ask(self):
        threading.Thread(target=lambda: self._taken.put(self.inbox.take()), daemon=True).start()
        return self

    def has_answer(self):
        return not self._taken.empty()

    def answer(self):
        return self._taken.get(timeout=30)

    def take(self):
        return self.ask().answer()


class Admin:
    """Looks at the broker from outside the transport."""

    def __init__(self, connection, namespace):
        self.channel = connection.channel()
        self.queue = f"{namespace}.{LANE}"

    def counts(self):
        """The lane's ready messages and its consumers."""
        found = self.channel.queue_declare(
            self.queue, durable=True, arguments={"x-queue-type": "quorum"}
        ).method
        return found.message_count, found.consumer_count


@pytest.fixture
def connect(broker_url, namespace):
    with ExitStack() as stack:

        def connect(url=broker_url, namespace=namespace, **options):
            transport = RabbitTransport(url, namespace, **options)
            stack.callback(transport.close)
            return transport

        yield connect


@pytest.fixture
def admin(broker_url, namespace):
    with pika.Connection(pika.URLParameters(broker_url)) as connection:
        yield Admin(connection, namespace)


@pytest.fixture
def proxy(broker_url):
    with Proxy(broker_url) as proxy:
        yield proxy
