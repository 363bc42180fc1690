"""A thread that runs handlers, so that the shard's own thread can watch them and outlive them."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any, TypeVar

Result = TypeVar("Result")
_Call = tuple[Callable[[], Any], Future[Any]]


class HandlerThread:
    def __init__(self) -> None:
        self._calls: SimpleQueue[_Call | None] | None = None

    def submit(self, call: Callable[[], Result]) -> Future[Result]:
        if self._calls is None:
            self._calls = SimpleQueue()
            # Not an executor's thread, which the interpreter would wait for at exit.
            name = f"{threading.current_thread().name}-handler"
            threading.Thread(target=_serve, args=(self._calls,), name=name, daemon=True).start()
        future: Future[Result] = Future()
        self._calls.put((call, future))
        return future

    def dismiss(self) -> None:
        """Have the thread end if its call ever does. The next call gets a new one."""
        if self._calls:
            self._calls.put(None)
            self._calls = None


def _serve(calls: "SimpleQueue[_Call | None]") -> None:
    while call := calls.get():
        _answer(*call)
        del call  # it holds a page of rows


def _answer(call: Callable[[], Any], future: Future[Any]) -> None:
    try:
        future.set_result(call())
    except BaseException as error:
        future.set_exception(error)
