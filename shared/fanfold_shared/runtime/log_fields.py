"""Gives every log record that is made during a shard's work its job, run and shard."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any

_fields: ContextVar[Mapping[str, Any] | None] = ContextVar("fanfold_log_fields", default=None)


@contextmanager
def logging_with(fields: Mapping[str, Any]) -> Iterator[None]:
    _install()
    token = _fields.set(fields)
    try:
        yield
    finally:
        _fields.reset(token)


@cache
def _install() -> None:
    # A record factory runs before `extra` is added, and so would make extra={"job": ...} raise.
    make = logging.Logger.makeRecord

    @wraps(make)
    def make_with_fields(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make(*arguments, **options)
        for name, value in (_fields.get() or {}).items():
            vars(record).setdefault(name, value)
        return record

    logging.Logger.makeRecord = make_with_fields  # type: ignore[method-assign]
