"""The stated limits on what a run stores, and the text that fits in them."""

import re
import traceback
from typing import Any

NAME_CHARACTERS = 200
PARAMS_BYTES = 256 * 1024
COUNTERS = 100
ERROR_CHARACTERS = 16_000
LABEL_CHARACTERS = 1_000
FAILED_ROWS = 10_000
BATCH_ROWS = 10_000

_IN_URL = r"(://[^\s:/]{0,256}:)[^\s/]{1,512}(?=@)"
_IN_QUERY = r"([?&](?:(?:ssl)?password|passwd|pwd)=)[^\s&'\"]+"
_PASSWORD = re.compile(f"{_IN_URL}|{_IN_QUERY}", re.IGNORECASE)


def without_passwords(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: without_passwords(each) for key, each in value.items()}
    if isinstance(value, list):
        return [without_passwords(each) for each in value]
    return _PASSWORD.sub(r"\1\2***", value) if isinstance(value, str) else value


def storable(text: str, limit: int) -> str:
    """Text that every database accepts. A long one keeps its start and its end."""
    text = text.encode(errors="backslashreplace").decode().replace("\0", "\\x00")
    if len(text) <= limit:
        return text
    half = limit // 2 - 20
    return f"{text[:half]} [{len(text) - 2 * half} characters cut] {text[-half:]}"


def summary_of(error: BaseException) -> str:
    """For logs and alerts, so without the statement and values that SQLAlchemy appends."""
    text = traceback.format_exception_only(error)[0].partition("\n[SQL:")[0]
    return storable(without_passwords(text.strip()), LABEL_CHARACTERS)


def report_of(error: BaseException) -> str:
    """The summary, a blank line, and the traceback."""
    trace = without_passwords("".join(traceback.format_exception(error)))
    return storable(f"{summary_of(error)}\n\n{trace}", ERROR_CHARACTERS)
