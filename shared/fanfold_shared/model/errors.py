"""The exceptions that Fanfold raises."""

from collections.abc import Iterable
from difflib import get_close_matches


class FanfoldError(Exception):
    """An error whose message names the cause and the cure, so it needs no traceback."""


class UsageError(FanfoldError, ValueError):
    """The caller's code or input is wrong, and trying again cannot help."""


class MissingTable(UsageError):
    """One of Fanfold's own tables is gone, which is no row's fault."""

    def __init__(self, table: str, database: str) -> None:
        super().__init__(
            f"Fanfold's table {table} is missing from {database}. Restore it from a backup, or "
            "give up the history: drop the other fanfold_ tables there, and start Fanfold again. "
            "If Alembic dropped it, pass include_name=fanfold.alembic.include_name to "
            "context.configure() in env.py."
        )


class Unreachable(FanfoldError):
    """A database does not answer. Trying again can help."""


class ClaimLost(Exception):
    """A fenced write matched no row: the shard is no longer this owner's."""


class OtherShape(Exception):
    """This process's code describes another source than the one the run started on."""


class Postponed(BaseException):
    """The shard cannot go on yet. It gives up its thread, at no cost of an attempt.

    It is no Exception, so that a handler's `except Exception` lets it through.
    """

    def __init__(self, seconds: float, why: str) -> None:
        super().__init__(why)
        self.seconds = seconds


def unknown(what: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that does not exist, with the nearest one that does."""
    by_folded = {each.casefold(): each for each in known}
    if nearest := get_close_matches(str(name).casefold(), by_folded, n=1):
        cure = f"Did you mean {by_folded[nearest[0]]!r}?"
    elif by_folded:
        names = sorted(by_folded.values())
        cure = f"Choose from: {', '.join(names[:12])}{', ...' if len(names) > 12 else '.'}"
    else:
        cure = "None is defined."
    return UsageError(f"Unknown {what} {name!r}. {cure}")
