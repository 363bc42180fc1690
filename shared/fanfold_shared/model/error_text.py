"""Errors as text for logs, alerts and the tables, with no secret in it."""

import re
import traceback
from typing import Any

from sqlalchemy import exc

from fanfold_shared.model import limits
from fanfold_shared.model.errors import FanfoldError
from fanfold_shared.model.hiding import Secrets, hide_in_urls

_ROW_VALUES = re.compile(r"^\[parameters: .*\n?", re.MULTILINE)  # as SQLAlchemy appends them


def without_passwords(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_passwords(each) for key, each in value.items()}
    if isinstance(value, list):
        return [without_passwords(each) for each in value]
    return hide_in_urls(value) if isinstance(value, str) else value


def summary_of(error: BaseException) -> str:
    """For logs and alerts, so without the statement and values that SQLAlchemy appends."""
    text = traceback.format_exception_only(error)[0].partition("\n[SQL:")[0]
    kind, colon, said = text.strip().partition(": ")  # `InvalidToken: ` names no secret
    secrets = Secrets()
    return limits.storable(secrets.hide(kind) + colon + secrets.hide(said), limits.LABEL_CHARACTERS)


def report_of(error: BaseException) -> str:
    """The summary, a blank line, and the traceback."""
    trace = Secrets().hide("".join(traceback.format_exception(error)))
    return limits.storable(f"{summary_of(error)}\n\n{trace}", limits.ERROR_CHARACTERS)


def traceback_for_log(trace: str) -> str:
    """Without passwords or rows' values, in text that any file or socket can encode."""
    return limits.storable(without_passwords(_ROW_VALUES.sub("", trace)), limits.ERROR_CHARACTERS)


def in_words(error: BaseException) -> str:
    """One line on an error of Fanfold's own work, without the statement or its values."""
    if isinstance(error, FanfoldError):
        return str(error)
    cause = error.orig if isinstance(error, exc.DBAPIError) and error.orig else error
    return summary_of(cause).splitlines()[0]
