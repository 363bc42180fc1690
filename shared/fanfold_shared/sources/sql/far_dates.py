"""PostgreSQL has dates that Python lacks, such as 'infinity'. As keys they are kept as text."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import sqlalchemy as sa

_TEXT_FORMAT = 0


@contextmanager
def loading_as_text(connection: sa.Connection) -> Iterator[None]:
    """Only for reading keys: a row's own column must hold a date, or fail."""
    with ExitStack() as stack:
        if connection.dialect.driver == "psycopg":
            driver: Any = connection.connection.driver_connection
            adapters = driver.adapters
            for name in "date", "timestamp", "timestamptz":
                usual = adapters.get_loader(adapters.types[name].oid, _TEXT_FORMAT)
                stack.callback(adapters.register_loader, name, usual)
                adapters.register_loader(name, _or_text(usual))
        yield


@cache
def _or_text(usual: Any) -> type:
    import psycopg
    from psycopg.abc import AdaptContext, Buffer
    from psycopg.adapt import Loader

    class DateOrText(Loader):
        def __init__(self, oid: int, context: AdaptContext | None = None) -> None:
            super().__init__(oid, context)
            self._load = usual(oid, context).load

        def load(self, data: Buffer) -> Any:
            try:
                return self._load(data)
            except psycopg.DataError:
                return bytes(data).decode()

    return DateOrText
