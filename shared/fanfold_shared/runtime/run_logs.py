"""Holds what users' code logs, and stores it with its run about twice a second."""

import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from fanfold_shared.model import limits
from fanfold_shared.model.error_text import summary_of, traceback_for_log
from fanfold_shared.model.hiding import Secrets
from fanfold_shared.model.rows import ClaimRow
from fanfold_shared.runtime.deployment import Deployment
from fanfold_shared.runtime.loop import Loop
from fanfold_shared.store import logs
from fanfold_shared.store.core import Store
from fanfold_shared.store.logs import Kind, Line, Outcome, Part

STORE_SECONDS = 0.5
_RUNS_REMEMBERED = 256
_FORMATTER = logging.Formatter()
# The kinds of the lines below WARNING, and of the others.
_OF_ROWS: tuple[Kind, Kind] = "information", "warnings and errors"
_OF_HOOKS: tuple[Kind, Kind] = "hooks", "hooks"
Room = dict[Kind, int]  # how many more lines a run may keep, as far as this process knows


class Lines:
    """Those of one batch, or with no outcome those of a shard's code outside its batches."""

    def __init__(self, keeper: "LogKeeper", row: ClaimRow, outcome: Outcome) -> None:
        self.row, self.outcome = row, outcome
        self.lowest_level = logging.INFO
        self.unstored: deque[Line] = deque()
        self.stored_open: list[int] = []  # the parts that wait for the batch's outcome
        self.keeper = keeper
        self._kinds = _OF_ROWS if row.kind == "work" else _OF_HOOKS
        self._room = keeper.room_of(row.token)

    def kind_of(self, level: int) -> Kind:
        return self._kinds[level >= logging.WARNING]

    def wants(self, level: int) -> bool:
        if self._room[self._kinds[0]] < 0:
            self.lowest_level = logging.WARNING
        return self._room[self.kind_of(level)] >= 0

    def keep(self, logger: str, level: int, message: object, arguments: Any, error: Any) -> None:
        text = _text_of(message, arguments, error)
        if len(text) > limits.LOG_CHARACTERS:  # a secret that is cut in two would not be found
            text = limits.storable(self.keeper.secrets.hide(text), limits.LOG_CHARACTERS)
        self._room[self.kind_of(level)] -= logs.weight(text)
        # A call may be for another shard than the one whose thread started it.
        self.unstored.append((time.time(), level, logger, self.outcome and self.row.id, text))
        self.keeper.waiting[self] = None

    def end(self, outcome: Outcome, error: BaseException | None = None) -> None:
        """The first word on its batch stands. A follower hears of lines that it has been shown."""
        if self.outcome != "open":
            return
        if error and self.stored_open and outcome == "rolled_back":
            news = f"The batch of shard {self.row.id} was rolled back: {summary_of(error)}"
            self.keep("fanfold", logging.WARNING, news, (), None)
        self.outcome = outcome


def _text_of(message: object, arguments: Any, error: Any) -> str:
    """Made at once, since the arguments may change. A line that cannot be made fails no batch."""
    try:
        if arguments and len(arguments) == 1 and isinstance(arguments[0], dict) and arguments[0]:
            arguments = arguments[0]
        text = str(message) % arguments if arguments else str(message)
    except Exception as fault:
        shown = message if isinstance(message, str) else type(message).__name__
        text = f"{shown} (which could not be formatted: {type(fault).__name__})"
    if error and error[0]:
        text += "\n" + traceback_for_log(_FORMATTER.formatException(error))
    return text


class LogKeeper:
    def __init__(self, deployment: Deployment, store: Store) -> None:
        self.waiting: dict[Lines, None] = {}  # in order: those with anything left to store
        self.loop = Loop("log keeper", self._store_waiting)
        self._deployment, self._store = deployment, store
        self._most = deployment.settings.log_lines
        self._storing = threading.Lock()
        self.room_of: Callable[[str], Room] = lru_cache(_RUNS_REMEMBERED)(
            lambda token: defaultdict(lambda: self._most or -1)
        )

    @cached_property
    def secrets(self) -> Secrets:
        settings, databases = self._deployment.settings, self._deployment.databases.distinct()
        named = f"{settings.web_tokens or ''} {settings.web_read_tokens or ''}".split()
        tokens = settings.web_token, *(each.partition(":")[2] for each in named)
        urls = settings.alert_webhook, *(settings.alert_urls or "").split()
        return Secrets([*tokens, *urls, *(each.url.password for each in databases)])

    def store_now(self) -> None:
        """Before a run can end, so that it ends with its lines. The loop retries a failure."""
        with suppress(Exception):
            self._store_waiting()

    def _store_waiting(self) -> float:
        if self.waiting:
            with self._storing:
                self._store_all(list(self.waiting))
        return STORE_SECONDS

    def _store_all(self, waiting: Sequence[Lines]) -> None:
        # Small batches that ended alike share a write. An open one's lines stay apart.
        alike: defaultdict[object, list[Lines]] = defaultdict(list)
        outcomes = {each: each.outcome for each in waiting}  # read first: no line follows it
        for each, outcome in outcomes.items():
            is_apart = outcome == "open" or each.stored_open
            alike[each if is_apart else (each.row.token, each.row.kind, outcome)].append(each)
        for group in alike.values():
            first, outcome = group[0], outcomes[group[0]]
            self._store_group(group, outcome)
            if first.stored_open and outcome != "open":
                logs.close(self._store, first.row.run_id, first.stored_open, outcome)
                first.stored_open = []
            for each in group if outcome != "open" else ():
                del self.waiting[each]
                if each.unstored:  # a call, or a handler that timed out, has gone on logging
                    self.waiting[each] = None

    def _store_group(self, group: Sequence[Lines], outcome: Outcome) -> None:
        """A line leaves its queue only once it is stored."""
        first, row = group[0], group[0].row
        room = self.room_of(row.token)
        lines = [(each, line) for each in group for line in list(each.unstored)]
        for start in range(0, len(lines), logs.LINES_TOGETHER):
            some = lines[start : start + logs.LINES_TOGETHER]
            part = Part(outcome, self._hidden([line for _, line in some]), row.id, row.epoch)
            number, left = logs.add(self._store, row.run_id, part, first.kind_of, self._most)
            for kind, count in left.items():
                room[kind] = min(room[kind], count)
            if number and outcome == "open":
                first.stored_open.append(number)
            for each, _ in some:
                each.unstored.popleft()

    def _hidden(self, lines: list[Line]) -> list[Line]:
        if not self.secrets.may_be_in("\n".join([line[-1] for line in lines])):
            return lines
        return [(*line[:4], self.secrets.hide(line[4])) for line in lines]
