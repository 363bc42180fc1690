"""What commands write: users' text made safe for a terminal, and logs as text or JSON."""

import json
import logging
import re
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any

import typer
from rich.console import Console

from fanfold_shared.model.error_text import traceback_for_log, without_passwords

output = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
# Control characters, Unicode's line separators and right-to-left marks, and lone surrogates, which
# cannot be printed.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_FIELDS = ("job", "run", "shard")


def plain(text: object) -> str:
    """The text on one line, with control characters escaped so that a terminal cannot obey them."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(text))


class LogFormat(StrEnum):
    text = "text"
    json = "json"


class LogLevel(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


LogFormatOption = Annotated[
    LogFormat, typer.Option("--log-format", envvar="FANFOLD_LOG_FORMAT", case_sensitive=False)
]
LogLevelOption = Annotated[
    LogLevel, typer.Option("--log-level", envvar="FANFOLD_LOG_LEVEL", case_sensitive=False)
]


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return json.dumps(self.entry(record), default=str)

    def entry(self, record: logging.LogRecord) -> dict[str, Any]:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname,
            "logger": record.name,
            "pid": record.process,
            "message": without_passwords(record.getMessage()),
        }
        entry |= {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}
        if record.exc_info:
            entry["traceback"] = traceback_for_log(self.formatException(record.exc_info))
        return entry


class _TextFormatter(_JsonFormatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = self.entry(record)
        fields = "".join(f" {name}={entry[name]}" for name in _FIELDS if name in entry)
        head = "{time} {level:7} {logger}[{pid}] {message}".format_map(entry) + fields
        trace = entry["traceback"].split("\n") if "traceback" in entry else []
        # A traceback is indented, so that none of its lines looks like a log record.
        return "\n    ".join(map(plain, (head, *trace)))


class _ConsoleHandler(logging.Handler):
    """Writes through the console that draws the progress bar, so that records go above it."""

    def filter(self, record: logging.LogRecord) -> bool:
        """Hide Fanfold's warnings about a run, which the bar and the summary already show."""
        is_repeat = record.name.startswith("fanfold") and hasattr(record, "run")
        is_news = bool(record.exc_info) and not hasattr(record, "failed_row")
        return not is_repeat or is_news or logging.root.level <= logging.INFO

    def emit(self, record: logging.LogRecord) -> None:
        try:
            errors.out(self.format(record))
        except Exception:
            self.handleError(record)


def configure_logging(log_format: LogFormat, level: LogLevel, *, above_bar: bool = False) -> None:
    """Set up logging. Call this before importing the app, so that the app's own setup wins."""
    handler = _ConsoleHandler() if above_bar else logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if log_format is LogFormat.json else _TextFormatter())
    logging.basicConfig(handlers=[handler], level=level.upper(), force=True)
    logging.captureWarnings(True)
    # httpx logs each URL that it calls, and a webhook's URL is a secret.
    for chatty in ("alembic", "httpx", "httpcore"):
        logging.getLogger(chatty).setLevel(logging.WARNING)
    # The pool logs a traceback for each connection that an outage broke. Fanfold reports the outage
    # itself, once.
    logging.getLogger("sqlalchemy.pool").setLevel(logging.CRITICAL)
