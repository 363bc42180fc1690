"""A scoring service with a limit, which counts what it is paid. It speaks just enough HTTP.

`GET /score/N` is a call, `GET /reset/CASE/ROWS` begins a lap, and `GET /books` gives its figures.
"""

import asyncio
import json
import math
import random
import sys
import time
from collections import Counter, deque
from typing import NamedTuple

FAILURES = 1 / 200


class Case(NamedTuple):
    rows: int = 20_000
    quota: float = math.inf  # calls a second, from a bucket that holds a second's worth
    later: float = 1  # the quota's factor, once half of the rows are paid for
    is_strict: bool = False  # no bucket: it counts the calls of the last second
    connections: float = math.inf
    has_tail: bool = False  # one call in 50 takes 1 to 5 s

    def latency(self):
        if self.has_tail and random.random() < 1 / 50:
            return random.uniform(1, 5)
        return random.uniform(0.1, 0.3)

    def seconds_at_limit(self, rows):
        """How long the rows take at all of the limit, or None with no limit."""
        rate = min(self.quota, self.connections / 0.2)
        return rows / 2 / rate * (1 + 1 / self.later) if rate < math.inf else None


CASES = {
    "quota": Case(quota=700),
    "halves": Case(quota=700, later=0.5),
    "doubles": Case(quota=700, later=2),
    "connections": Case(connections=140),
    "strict": Case(quota=700, is_strict=True),
    "open": Case(rows=100_000),
    "tail": Case(rows=50_000, has_tail=True),
}


class Books:
    def __init__(self, case, rows):
        self.case, self.rows = case, rows
        self.paid = Counter()
        self.refusals = self.in_flight = self.peak = 0
        self._tokens, self._filled_at = case.quota, time.monotonic()
        self._last_second = deque()

    def _count_last_second(self):
        while self._last_second and self._last_second[0] < time.monotonic() - 1:
            self._last_second.popleft()
        return len(self._last_second)

    def admit(self):
        case, now, recent = self.case, time.monotonic(), self._count_last_second()
        quota = case.quota * (case.later if 2 * len(self.paid) >= self.rows else 1)
        if quota < math.inf:
            self._tokens = min(self._tokens + (now - self._filled_at) * quota, quota)
            self._filled_at = now
        is_over = recent >= quota if case.is_strict else self._tokens < 1
        if is_over or self.in_flight >= case.connections:
            self.refusals += 1
            return False
        self._tokens -= 1
        self._last_second.append(now)
        self.in_flight += 1
        self.peak = max(self.peak, self.in_flight)
        return True

    def figures(self):
        return {
            "paid": len(self.paid),
            "repeats": self.paid.total() - len(self.paid),
            "refusals": self.refusals,
            "in_flight": self.in_flight,
            "peak": self.peak,
            "last_second": self._count_last_second(),
        }


class Connection(asyncio.Protocol):
    books = Books(Case(), 0)

    def connection_made(self, transport):
        self._transport, self._received = transport, b""

    def data_received(self, data):
        self._received += data
        if self._received.endswith(b"\r\n\r\n"):
            path, self._received = self._received.split(b" ", 2)[1].decode(), b""
            self._serve(*path.split("/")[1:])

    def _serve(self, what, *arguments):
        books = Connection.books
        if what == "reset":
            Connection.books = Books(CASES[arguments[0]], int(arguments[1]))
        if what != "score":
            return self._answer(200, json.dumps(books.figures()))
        if not books.admit():
            return self._answer(429, "", "Retry-After: 1\r\n")
        number, fails = int(arguments[0]), random.random() < FAILURES
        if not fails:
            books.paid[number] += 1

        def finish():
            books.in_flight -= 1
            self._answer(500 if fails else 200, str(number % 97))

        asyncio.get_running_loop().call_later(books.case.latency(), finish)

    def _answer(self, status, body, headers=""):
        if not self._transport.is_closing():
            head = f"HTTP/1.1 {status} -\r\nContent-Length: {len(body)}\r\n{headers}\r\n"
            self._transport.write((head + body).encode())


async def serve(port):
    loop = asyncio.get_running_loop()
    server = await loop.create_server(Connection, "127.0.0.1", port, backlog=4096)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(serve(int(sys.argv[1])))
