"""An application's own Engine, given in place of a URL.

Fanfold needs its own pool, isolation level and checks, and must not change those of the
application. So it makes its own engine, whose connections are opened and set up by the given one.
"""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

from sqlalchemy import URL, Engine, event

from fanfold_shared.db.urls import parse_url
from fanfold_shared.model.errors import UsageError

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncEngine

Location: TypeAlias = "str | URL | Engine | AsyncEngine"

_REWRITING_EVENTS = ("before_execute", "before_cursor_execute")
_EVENTS = ("after_execute", "after_cursor_execute", "commit", "rollback")
# Of an async engine's connect_args, those that do not decide where or how safely it connects.
_ONLY_TUNING = {
    *("check_same_thread", "timeout", "command_timeout", "connect_timeout", "prepare_threshold"),
    *("statement_cache_size", "prepared_statement_cache_size", "prepared_statement_name_func"),
}


def resolve(location: Location) -> tuple[URL, Engine | None]:
    """Its URL, and the engine that opens its connections, if it has one that threads can use."""
    engine: Any = getattr(location, "sync_engine", location)
    if not isinstance(engine, Engine):
        if not isinstance(location, str | URL):
            kind = type(location).__name__
            raise UsageError(f"A database is given as a URL or an Engine, not as a {kind}.")
        return parse_url(location), None
    if engine.get_execution_options().get("schema_translate_map"):
        raise UsageError(
            "Fanfold reads the catalog, which does not follow an engine's schema_translate_map. "
            "Give it an engine that sets search_path, or name the schema in each Table."
        )
    if not engine.dialect.is_async:
        return parse_url(engine.url), engine
    if lost := _set_up_beyond_url(engine):
        raise UsageError(
            f"Handlers run on threads, which cannot use an async engine, and its URL lacks {lost}. "
            "Give Fanfold a URL that has these settings, or an engine from create_engine()."
        )
    return parse_url(engine.url), None


def _set_up_beyond_url(engine: Engine) -> str | None:
    # SQLAlchemy keeps the driver's arguments only in the function that connects.
    used = inspect.getclosurevars(engine.pool._creator).nonlocals.get("cparams")
    listeners = (*engine.dialect.dispatch.do_connect, *engine.pool.dispatch.connect)
    if used is None or any(not each.__module__.startswith("sqlalchemy.") for each in listeners):
        return "what its listeners or its creator do"
    _, from_url = engine.dialect.create_connect_args(engine.url)
    extra = sorted(used.keys() - from_url.keys() - _ONLY_TUNING)
    return f"its connect_args {', '.join(extra)}" if extra else None


def options_of(given: Engine) -> dict[str, Any]:
    """For `create_engine`."""
    serializers = {
        f"json_{name}": function
        for name in ("serializer", "deserializer")
        if (function := getattr(given.dialect, f"_json_{name}", None))
    }
    return {"creator": _opener(given), "hide_parameters": given.hide_parameters, **serializers}


def _opener(given: Engine) -> Callable[[], Any]:
    pool = given.pool.recreate()  # with the same arguments and listeners, and no connections

    def open_one() -> Any:
        pooled = pool.connect()
        pooled.detach()
        pooled.commit()  # what the listeners have set
        return pooled.dbapi_connection

    return open_one


def copy_listeners(given: Engine, own: Engine) -> None:
    """Those on the class Engine apply to both as it is."""
    # On SQLite a listener of "begin" issues BEGIN, which Fanfold does itself.
    begin = () if own.dialect.name == "sqlite" else ("begin",)
    for name in (*_REWRITING_EVENTS, *_EVENTS, *begin):
        options = {"retval": True} if name in _REWRITING_EVENTS else {}
        heard = getattr(given.dispatch, name)
        for listener in heard:
            if listener not in getattr(own.dispatch, name):
                event.listen(own, name, listener, **options)
