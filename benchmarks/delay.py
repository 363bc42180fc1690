"""Puts the servers at a distance: a proxy, in a process of its own, that lengthens a round trip.

It holds back what a client sends for the whole delay, and passes replies at once.
"""

import asyncio
import os
import selectors
import socket
import subprocess
import sys
from collections import deque
from contextlib import ExitStack, contextmanager
from urllib.parse import urlsplit

_PORTS = {"postgres": 5432, "rabbitmq": 5672}


class End(asyncio.Protocol):
    """One side of a relayed connection, which passes what it receives to the `other`."""

    def __init__(self, seconds=0, other=None):
        self._seconds, self.other = seconds, other
        self._held = deque()

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self._held.append(data)
        if self._seconds:
            asyncio.get_running_loop().call_later(self._seconds, self._pass_on)
        else:
            self._pass_on()

    def connection_lost(self, error):
        self.data_received(None)

    def _pass_on(self):
        data, transport = self._held.popleft(), self.other.transport
        if data is None:
            transport.close()
        elif not transport.is_closing():
            transport.write(data)


async def relay(listener, host, port, seconds):
    loop = asyncio.get_running_loop()
    listener.setblocking(False)
    while True:
        accepted, _ = await loop.sock_accept(listener)
        accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client = End(seconds)
        server = client.other = End(other=client)
        transport, _ = await loop.create_connection(lambda server=server: server, host, port)
        transport.pause_reading()  # until there is a client to pass it to
        await loop.connect_accepted_socket(lambda client=client: client, accepted)
        transport.resume_reading()


@contextmanager
def _proxy(url, default_port, milliseconds):
    parts = urlsplit(url)
    with socket.create_server(("127.0.0.1", 0), backlog=512) as listener:
        arguments = listener.fileno(), parts.hostname, parts.port or default_port, milliseconds
        command = [sys.executable, "-m", __name__, *map(str, arguments)]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            user, at, _ = parts.netloc.rpartition("@")
            near = f"{user}{at}127.0.0.1:{listener.getsockname()[1]}"
            try:
                yield url.replace(parts.netloc, near, 1)
            finally:
                process.kill()


@contextmanager
def distant_servers(milliseconds):
    """From here on, PostgreSQL and RabbitMQ are found behind the proxy."""
    from benchmarks.rig import find_server  # the proxy's own process needs neither
    from tests import servers

    with ExitStack() as stack:
        for kind, port in _PORTS.items() if milliseconds else ():
            proxy = _proxy(find_server(kind), port, milliseconds)
            os.environ[servers.variable(kind)] = stack.enter_context(proxy)
        servers.find.cache_clear()
        yield


def main(descriptor, host, port, milliseconds):
    listener = socket.socket(fileno=int(descriptor))
    # The default selector would round each wait up to a whole millisecond.
    loop = asyncio.SelectorEventLoop(selectors.SelectSelector())
    loop.run_until_complete(relay(listener, host, int(port), float(milliseconds) / 1000))


if __name__ == "__main__":
    main(*sys.argv[1:])
