import socket
import threading

import pytest


@pytest.fixture
def one_app(make_app, new_database):
    """For what does not depend on the kind of database."""
    return make_app(new_database("postgres", migrated=True))


@pytest.fixture
def gate(start_fleet):
    """An event for handlers to wait on. It opens before the fleet stops."""
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def closed_port():
    """A port of this test's own, on which nothing listens."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]
