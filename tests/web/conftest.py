import socket
import threading
from contextlib import ExitStack, suppress

import httpx
import pytest
import uvicorn

from fanfold import web
from tests.waiting import wait_until

TOKEN = "a-token-for-tests-0123456789"
AS_PAGE = {"accept": "text/html"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


@pytest.fixture
def small_app(make_app, new_database):
    """For what does not depend on the kind of database."""
    return make_app(new_database("sqlite", migrated=True))


@pytest.fixture
def open_dashboard(make_app):  # so that it stops before its apps close
    """Call with an app to serve it, for a client of that server."""
    with ExitStack() as stack:

        def start(app):
            port, stop = free_port(), threading.Event()
            thread = threading.Thread(target=web.serve, args=(app, "127.0.0.1", port, stop))
            thread.start()
            stack.callback(thread.join)
            stack.callback(stop.set)
            return stack.enter_context(client_of(port))

        yield start


@pytest.fixture
def host_app(make_app):
    """Call with any ASGI app to serve it as its author would."""
    with ExitStack() as stack:

        def start(asgi):
            port = free_port()
            server = uvicorn.Server(uvicorn.Config(asgi, port=port, log_config=None))
            thread = threading.Thread(target=server.run)
            thread.start()
            stack.callback(thread.join)
            stack.callback(setattr, server, "should_exit", True)
            return stack.enter_context(client_of(port))

        yield start


def client_of(port):
    wait_until(lambda: is_listening(port))
    return httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60)
