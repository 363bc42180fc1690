"""Hooks into `logging` during a shard's work: records get its job, run and shard, and are kept.

A line at INFO is kept even where the application prints none. The logger is told that the level is
enabled, and gets in place of a record one that its filter stops. No hook is on the stack while the
application's handlers run, since some of them find the caller by counting frames.
"""

import logging
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, Protocol


class Keeps(Protocol):
    lowest_level: int  # that it may want. Past the bound, this test is all that a line costs.

    def wants(self, level: int) -> bool: ...

    def keep(self, logger: str, level: int, message: Any, arguments: Any, error: Any) -> None: ...


# Fanfold's own lines are about the fleet. httpx logs each URL, and a webhook's URL is a secret.
_NEVER_KEPT = ("fanfold", "httpx", "httpcore")
_UNPRINTED = logging.makeLogRecord({})
_fields: ContextVar[Mapping[str, Any] | None] = ContextVar("fanfold_log_fields", default=None)
_keeper: ContextVar[Keeps | None] = ContextVar("fanfold_log_keeper", default=None)


@contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    _install()
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def logging_with(fields: Mapping[str, Any]) -> AbstractContextManager[None]:
    return _setting(_fields, fields)


def kept_in(keeper: Keeps | None) -> AbstractContextManager[None]:
    return _setting(_keeper, keeper)


def _is_silenced(logger: logging.Logger, level: int) -> bool:
    """By a choice about this logger, as opposed to the root's level."""
    if logger.disabled or logger.manager.disable >= level:
        return True
    while logger.parent and not logger.level:
        logger = logger.parent
    return bool(logger.parent)


@cache
def _is_ever_kept(name: str) -> bool:
    return name.partition(".")[0] not in _NEVER_KEPT


@cache
def _install() -> None:
    # A record factory runs before `extra` is added, and so would make extra={"job": ...} raise.
    kind: Any = logging.Logger
    is_printed, make, passes = kind.isEnabledFor, kind.makeRecord, kind.filter

    def is_only_kept(logger: logging.Logger, level: int) -> bool:
        return (
            level >= logging.INFO and _is_ever_kept(logger.name) and not _is_silenced(logger, level)
        )

    @wraps(is_printed)
    def is_enabled(logger: logging.Logger, level: int) -> Any:
        keeper = _keeper.get()
        if keeper is None or level < keeper.lowest_level:
            return is_printed(logger, level)
        return is_printed(logger, level) or (keeper.wants(level) and is_only_kept(logger, level))

    @wraps(make)
    def make_record(
        logger: logging.Logger,
        name: str,
        level: int,
        fn: str,
        lno: int,
        msg: object,
        args: Any,
        exc_info: Any,
        *more: Any,
        **options: Any,
    ) -> logging.LogRecord:
        if keeper := _keeper.get():
            if keeper.wants(level) and _is_ever_kept(name):
                token = _keeper.set(None)  # an argument's __str__ may log too
                try:
                    keeper.keep(name, level, msg, args, exc_info)
                finally:
                    _keeper.reset(token)
            if not is_printed(logger, level) and is_only_kept(logger, level):
                return _UNPRINTED
        record: logging.LogRecord = make(
            logger, name, level, fn, lno, msg, args, exc_info, *more, **options
        )
        for field, value in (_fields.get() or {}).items():
            vars(record).setdefault(field, value)
        return record

    @wraps(passes)
    def passes_if_printed(logger: logging.Logger, record: logging.LogRecord) -> Any:
        return record is not _UNPRINTED and passes(logger, record)

    kind.filter, kind.makeRecord, kind.isEnabledFor = passes_if_printed, make_record, is_enabled
