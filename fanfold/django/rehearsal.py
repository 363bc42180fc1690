"""Keeps a dry run from writing on Django's own connections, as a function of `.map` could."""

from functools import cache, wraps
from typing import Any

from django.db.backends.utils import CursorWrapper

from fanfold.django.lending import Lent
from fanfold.rehearsal.rollback import refuse_write


@cache
def refuse_other_writes() -> None:
    # Each thread has its own connections, so `execute_wrapper` cannot reach them all.
    kind: Any = CursorWrapper
    execute = kind._execute_with_wrappers

    @wraps(execute)
    def checked(cursor: Any, sql: Any, *arguments: Any, **options: Any) -> Any:
        if not isinstance(cursor.db, Lent):
            refuse_write(str(sql), cursor.db.vendor)
        return execute(cursor, sql, *arguments, **options)

    kind._execute_with_wrappers = checked
