"""What `source.map(fn)` was given, checked when it is written."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from fanfold_shared.model.errors import Postponed, UsageError


class CallOptions(NamedTuple):
    function: Callable[..., Any]
    is_async: bool
    concurrency: int | None

    @classmethod
    def of(cls, function: Callable[..., Any], concurrency: int | None) -> "CallOptions":
        if not callable(function):
            raise UsageError(f"map() takes a function of (item, ctx), not {function!r:.60}.")
        if concurrency is not None and (type(concurrency) is not int or concurrency < 1):
            raise UsageError(
                f"map()'s concurrency must be a whole number from 1, not {concurrency!r}."
            )
        try:
            inspect.signature(function, follow_wrapped=False).bind("item", "ctx")
        except (TypeError, ValueError):
            raise UsageError(
                "map() calls its function as fn(item, ctx), so it must take those two."
            ) from None
        called = (function, type(function).__call__)
        lazy = (inspect.isgeneratorfunction, inspect.isasyncgenfunction)
        if any(is_lazy(each) for is_lazy in lazy for each in called):
            raise UsageError("The function given to map() must return its result, not yield it.")
        return cls(function, any(map(inspect.iscoroutinefunction, called)), concurrency)


class NeedsCalls(Postponed):
    """A `.map` inside a `.then` function shows only once a parent has been read."""

    def __init__(self) -> None:
        super().__init__(0, "")
