"""Which database errors are worth trying again."""

import functools
import re
from collections.abc import Callable
from typing import Literal, ParamSpec, TypeVar

from sqlalchemy import exc

from fanfold_shared.model.errors import Unreachable

# Serialization failure, deadlock, lock timeout, too many clients, server going or gone.
_POSTGRES_STATES = ("40001", "40P01", "55P03", "53300", "57P", "08")
# Trouble with the connection or in the server, after which a commit may have gone through.
_IN_DOUBT = ("08", "40003", "53", "57", "58", "XX")
# Row changed, deadlock: the server has rolled the whole transaction back.
MYSQL_ROLLED_BACK = {1020, 1213}
# Also too many clients, shutdown, failed commit, lock timeout, query killed, DDL under way,
# connection killed.
_MYSQL_CODES = MYSQL_ROLLED_BACK | {1040, 1053, 1180, 1205, 1317, 1684, 1927}
_MYSQL_FORBIDDEN_BY_OPTION, _MYSQL_READ_ONLY = 1290, 1836
_NO_SUCH_TABLE = ("42P01", 1146)
_SQLITE_NAMES = ("SQLITE_BUSY", "SQLITE_LOCKED")

_LOST_RACES = ("40001", "40P01", *MYSQL_ROLLED_BACK)

# unreachable: the server takes no connections, or no writes. That is never a row's fault.
# lost_race: a deadlock, which the next try is unlikely to meet. The other side has got through.
# transient: a lost connection or a timeout, caused by the server or by one row.
# refusal: the database said no to what was written, so a commit that raised this did not happen.
Fault = Literal["unreachable", "lost_race", "transient", "refusal", "other"]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def mysql_code(error: BaseException | None) -> int | None:
    code = error.args[0] if error and error.args else None
    return code if isinstance(code, int) else None


def is_refusal(error: BaseException) -> bool:
    """Whether a commit surely failed, at a deferred constraint or a trigger's exception."""
    state = getattr(getattr(error, "orig", None), "sqlstate", None) or ""
    return isinstance(error, exc.IntegrityError) or bool(state and not state.startswith(_IN_DOUBT))


def is_from_demoted_server(error: BaseException) -> bool:
    """After a failover the old primary may still answer, but it takes no writes."""
    if mysql_code(error) == _MYSQL_FORBIDDEN_BY_OPTION:  # the option may be another one
        return bool(re.search("read[-_]only", str(error), re.IGNORECASE))
    return getattr(error, "sqlstate", None) == "25006" or mysql_code(error) == _MYSQL_READ_ONLY


def missing_own_table(error: BaseException) -> str | None:
    """The one of Fanfold's tables that a driver's error says does not exist."""
    message = str(error).partition("\n")[0]
    code = mysql_code(error) or getattr(error, "sqlstate", None)
    is_missing = code in _NO_SUCH_TABLE or message.startswith("no such table")
    found = re.search(r"\bfanfold_\w+\b(?!\.)", message) if is_missing else None
    return found[0] if found else None


def is_transient(error: BaseException) -> bool:
    if isinstance(error, Unreachable | exc.TimeoutError):
        return True
    if not isinstance(error, exc.DBAPIError):
        return False
    return (
        error.connection_invalidated
        or (getattr(error.orig, "sqlstate", None) or "").startswith(_POSTGRES_STATES)
        or mysql_code(error.orig) in _MYSQL_CODES
        or getattr(error.orig, "sqlite_errorname", "").startswith(_SQLITE_NAMES)
    )


def classify(error: BaseException) -> Fault:
    cause = getattr(error, "orig", error)
    if isinstance(error, Unreachable | exc.TimeoutError) or is_from_demoted_server(cause):
        return "unreachable" if is_transient(error) else "other"
    if is_transient(error):
        is_race = (mysql_code(cause) or getattr(cause, "sqlstate", None)) in _LOST_RACES
        return "lost_race" if is_race else "transient"
    return "refusal" if is_refusal(error) else "other"


def _again(
    call: Callable[Arguments, Result], tries: int, is_cured: Callable[[exc.DBAPIError], bool]
) -> Callable[Arguments, Result]:
    @functools.wraps(call)
    def repeating(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        for _ in range(tries - 1):
            try:
                return call(*args, **kwargs)
            except exc.DBAPIError as error:
                if not is_cured(error):
                    raise
        return call(*args, **kwargs)

    return repeating


def again_after_deadlock(change: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Repeat a transaction that lost a race. One that lost its connection may have committed."""
    return _again(change, 5, lambda error: is_transient(error) and not error.connection_invalidated)


def again_after_disconnect(read: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Repeat a read that met a pooled connection from before the server restarted."""
    return _again(read, 2, lambda error: error.connection_invalidated)
