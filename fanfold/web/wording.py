"""Fanfold's messages name commands and arguments. A page names its buttons and fields instead."""

import re
from collections.abc import Callable

_REWORDINGS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"pass (rerun=True \(--rerun\)|--rerun or rerun=True)": "trigger it with “Run the slot again”",
    r"rerun=True needs the slot= to run again": "Choose the slot to run again",
    r"`fanfold (pause|resume|cancel|retry) (\d+)`": lambda it: f"“{it[1].title()}” on run {it[2]}",
    r"`(?:fanfold )?(resume|retry)`": lambda it: f"“{it[1].title()}”",
    r"use `fanfold pause RUN`": "open its page",
    r"`fanfold status (\d+)`": r"run \1",
    r"`fanfold status` lists": "The Runs page lists",
    r"`fanfold trigger --slot`": "Slot on the job's page",
    r"Go on with: fanfold schedule \S+ --resume": "Resume it on the job's page.",
    r"--(from|to)\b": lambda it: it[1].title(),
    r"\b(slot|key)=(?= )": lambda it: it[1].title(),
    r"\bat=(?= )": "Start at",
    r"\blimit=(?= )": "Canary",
    r"(?:^Invalid request: |; )(?:body\.)?(\w+): Input should": lambda it: (
        f"{'. ' * it[0].startswith(';')}{it[1].title()} should"
    ),
}


def in_page_words(message: str) -> str:
    for pattern, words in _REWORDINGS.items():
        message = re.sub(pattern, words, message)
    return message
