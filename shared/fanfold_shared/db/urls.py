"""Reads a database URL, and chooses the driver for it."""

import os

from sqlalchemy import URL, exc, make_url

from fanfold_shared.model.errors import UsageError

# Fanfold must know a driver's errors, and how to cut its connections, so it has one for each.
_DRIVERS = {
    "postgresql": "postgresql+psycopg",
    "postgres": "postgresql+psycopg",
    "mysql": "mysql+pymysql",
    "mariadb": "mysql+pymysql",
    "sqlite": "sqlite",
}
_SPELLINGS = {*_DRIVERS.values(), "mariadb+pymysql"}
# Handlers run on threads, so an application's async URL stands for the same database.
_ASYNC_DRIVERS = {"asyncpg", "psycopg_async", "aiomysql", "asyncmy", "aiosqlite"}
_ASYNC_ONLY = ("prepared_statement_cache_size", "statement_cache_size", "async_fallback")
_LIBPQ_NAMES = {"ssl": "sslmode", "timeout": "connect_timeout"}  # of asyncpg's options
_SSL_MODES = {"true": "require", "false": "disable"}


def parse_url(text: str | URL) -> URL:
    try:
        url = make_url(text)
    except (exc.ArgumentError, ValueError):
        raise UsageError(
            "A database URL is malformed. Write it as postgresql://user:password@host/name, "
            "mysql://user:password@host/name or sqlite:///file.db."
        ) from None
    if url.get_backend_name() not in _DRIVERS:
        raise UsageError(
            f"Fanfold runs on PostgreSQL, MariaDB, MySQL and SQLite, not on {url.drivername!r}."
        )
    if "@" in (url.host or ""):
        raise UsageError("A database URL's password holds an @. Write it as %40.")
    url = _with_own_driver(url)
    if url.get_backend_name() == "sqlite":
        if url.database in (None, "", ":memory:"):
            raise UsageError("Threads cannot share SQLite in memory. Use sqlite:///file.db.")
        # So that a later change of folder does not open another file.
        url = url.set(database=os.path.abspath(url.database))
    return url


def _with_own_driver(url: URL) -> URL:
    backend, _, driver = url.drivername.partition("+")
    if url.drivername in _SPELLINGS:
        return url
    own = url.set(drivername=_DRIVERS[backend])
    if driver in _ASYNC_DRIVERS:
        query = {name: value for name, value in url.query.items() if name not in _ASYNC_ONLY}
        if driver == "asyncpg":
            query = {_LIBPQ_NAMES.get(name, name): value for name, value in query.items()}
            if mode := _SSL_MODES.get(str(query.get("sslmode")).lower()):
                query["sslmode"] = mode
        return own.set(query=query)
    if driver not in ("", "pysqlite"):
        raise UsageError(
            f"Fanfold does not run on the driver {driver}, whose errors it could misjudge. Give it "
            f"the URL {shown(own)}, and install {package_for(own)}. Your application can keep its "
            "own driver."
        )
    return own


def package_for(url: URL) -> str:
    extra = {"postgresql": "[postgres]", "sqlite": ""}.get(url.get_backend_name(), "[mysql]")
    return f"fanfold{extra}"


def shown(url: URL) -> str:
    """The URL without its password, which may be in the query too."""
    return url.set(query={}).render_as_string(hide_password=True)
