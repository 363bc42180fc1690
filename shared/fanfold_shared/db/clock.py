"""The database's clock, in seconds since 1970. It is the only clock that processes share."""

from typing import Any

from sqlalchemy import Double
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.compiler import SQLCompiler
from sqlalchemy.sql.expression import FunctionElement

_MYSQL = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)"
_SQL = {
    # now() would stand still for the whole transaction.
    "postgresql": "date_part('epoch', clock_timestamp())",
    "mysql": _MYSQL,
    "mariadb": _MYSQL,
    "sqlite": "round((julianday('now') - 2440587.5) * 86400.0, 3)",
}


class _Now(FunctionElement[float]):
    type = Double()
    name = "now"
    inherit_cache = True


@compiles(_Now)
def _compile(element: _Now, compiler: SQLCompiler, **options: Any) -> str:
    return _SQL[compiler.dialect.name]


NOW = _Now()
