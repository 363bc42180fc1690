"""Where users' calls run: async ones on the process's one event loop, plain ones on threads."""

import asyncio
import inspect
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import copy_context
from functools import cache, partial
from typing import Any, TypeVar

from fanfold_workers.handler_thread import HandlerThread

Answer = TypeVar("Answer")
MOST_THREADS = 256
_MOST_TASKS = 10_000
_SPARE_FILES = 128
_IDLE_SECONDS = 10.0
_starting = threading.Lock()
_idle: dict[HandlerThread, asyncio.TimerHandle] = {}  # only the event loop's thread touches it


def event_loop() -> asyncio.AbstractEventLoop:
    """It outlives every run, since a module's client stays bound to the loop that it first met."""
    with _starting:
        return _loop_of(os.getpid())


@cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    _idle.clear()  # a forked process has none of its parent's threads
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="fanfold-calls", daemon=True).start()
    return loop


def most_tasks() -> int:
    """Each call is likely to need a socket, and the databases must still get theirs."""
    files = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return _MOST_TASKS if files < 0 else min(max(files - _SPARE_FILES, files // 2), _MOST_TASKS)


def on_loop(function: Callable[..., Answer], *arguments: Any) -> Answer:
    """Have the event loop's thread call it, and wait for that."""
    answer: Future[Answer] = Future()

    def call() -> None:
        try:
            answer.set_result(function(*arguments))
        except BaseException as error:
            answer.set_exception(error)

    event_loop().call_soon_threadsafe(call)
    return answer.result()


async def on_thread(
    function: Callable[..., Any], arguments: tuple[Any, ...], clean_up: Callable[[], None]
) -> Any:
    """If this is cancelled, the thread is left behind to end by itself."""
    loop = asyncio.get_running_loop()
    if _idle:
        thread, retirement = _idle.popitem()
        retirement.cancel()
    else:
        thread = HandlerThread()
    answer = thread.submit(
        partial(copy_context().run, _without_stop_iteration, function, *arguments)
    )
    try:
        value = await asyncio.shield(asyncio.wrap_future(answer))
    finally:
        if answer.done():
            _idle[thread] = loop.call_later(_IDLE_SECONDS, _retire, thread, clean_up)
        else:
            _retire(thread, clean_up)
    # A lambda or a decorator can hide that a function is async.
    return await value if inspect.isawaitable(value) else value


def _without_stop_iteration(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except StopIteration as error:  # asyncio cannot pass it on, and would wait for ever
        raise RuntimeError("The call raised StopIteration.") from error


def _retire(thread: HandlerThread, clean_up: Callable[[], None]) -> None:
    _idle.pop(thread, None)
    thread.submit(clean_up)
    thread.dismiss()
