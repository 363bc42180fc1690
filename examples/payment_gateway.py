"""A stand-in payment service for orders.py, with a rate limit and idempotency keys."""

import threading
import time
from collections import Counter, deque
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

CALLS_PER_SECOND = 60
LOST_ANSWER = 7  # this order's first attempt is made, and its answer never arrives


def outcome(order_id, attempt):
    """Every tenth order is declined, and every other third one pays at its second attempt."""
    if order_id % 10 == 0:
        return "declined"
    return "pending" if order_id % 3 == 0 and attempt == 1 else "paid"


class Gateway(ThreadingHTTPServer):
    """`POST /collect/ORDER` makes one attempt at payment for each Idempotency-Key."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Collect)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.attempts, self.replays, self.refusals = Counter(), 0, 0
        self._answers = {}
        self._calls = deque(maxlen=CALLS_PER_SECOND)
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def collect(self, order_id, key):
        with self._lock:
            if len(self._calls) == CALLS_PER_SECOND and time.monotonic() - self._calls[0] < 1:
                self.refusals += 1
                return 429, "slow down"
            self._calls.append(time.monotonic())
            if key in self._answers:
                self.replays += 1
                return 200, self._answers[key]
            self.attempts[order_id] += 1
            self._answers[key] = outcome(order_id, self.attempts[order_id])
            return (504, "timed out") if order_id == LOST_ANSWER else (200, self._answers[key])


class Collect(BaseHTTPRequestHandler):
    def do_POST(self):
        order_id = int(self.path.removeprefix("/collect/"))
        status, text = self.server.collect(order_id, self.headers["Idempotency-Key"])
        self.send_response(status)
        if status == 429:
            self.send_header("Retry-After", "1")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        """Keep the example's output short."""
