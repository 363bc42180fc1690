import shutil
import socket
import threading
from contextlib import ExitStack, suppress

import httpx
import pytest
import uvicorn
from playwright.sync_api import sync_playwright

from fanfold import web
from tests.servers import lack
from tests.waiting import wait_until
from tests.web.browsing import User, conditions_for
from tests.web.proxy import proxy_to, self_signed

TOKEN = "a-token-for-tests-0123456789"
AS_PAGE = {"accept": "text/html"}
CHROMIUM_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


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


def pytest_generate_tests(metafunc):
    if "conditions" in metafunc.fixturenames:
        tests = [name for name in vars(metafunc.module) if name.startswith("test_")]
        position = len(metafunc.module.__name__) + tests.index(metafunc.function.__name__)
        marker = metafunc.definition.get_closest_marker("conditions")
        pinned = marker.kwargs if marker else {}
        metafunc.parametrize("conditions", conditions_for(position, **pinned), ids=str)


# Not for the session: Playwright's event loop would get in the way of other tests' `asyncio.run`.
@pytest.fixture(scope="package")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("google-chrome")):
        lack("no chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=CHROMIUM_FLAGS)


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    return self_signed(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def user(conditions, browser, tls, monkeypatch, new_database, make_app, open_dashboard):
    """A `User` with an app. The test must end with no script error or policy violation."""
    faults = []
    screen = {"width": 360, "height": 700} if conditions.phone else {"width": 1200, "height": 700}
    with ExitStack() as stack:

        def start(app, proxy):
            is_proxied, settings, token = proxy or conditions.tls, app.deployment.settings, None
            if is_proxied and not settings.web_token:
                settings.web_token = token = TOKEN
            direct = open_dashboard(app).base_url
            if not is_proxied:
                return str(direct), None, None
            proxy = stack.enter_context(proxy_to(direct.port, tls if conditions.tls else None))
            return proxy.url, proxy, token

        with browser.new_context(viewport=screen, ignore_https_errors=True) as context:
            page = context.new_page()
            page.clock.install()
            page.on("pageerror", faults.append)
            page.on("console", lambda line: "Content Security" in line.text and faults.append(line))
            app = make_app(new_database(conditions.kind, migrated=True))
            user = User(page, conditions, app, start)
            yield user
            user.check_width()
    assert not faults
