"""The application's kind of ORM session, with its class, listeners and options."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, NamedTuple

from sqlalchemy import Connection

from fanfold_shared.model.errors import UsageError

if TYPE_CHECKING:
    from sqlalchemy.orm import Session

OPTION = "fanfold_sessions"  # the execution option by which a connection knows its SessionKind
# These say where and when a session commits, which is for Fanfold to say.
_NOT_TAKEN = {
    *("bind", "binds", "twophase", "autobegin", "autocommit", "join_transaction_mode"),
    *("expire_on_commit", "close_resets_only", "sync_session_class"),
}
_handling: ContextVar[Any] = ContextVar("fanfold_ctx", default=None)


class SessionKind(NamedTuple):
    base: "type[Session]"
    options: dict[str, Any]
    bind: Any = None  # the engine of the application's own sessions
    scoped: Any = None  # its scoped_session

    @classmethod
    def of(cls, factory: Any) -> "SessionKind":
        from sqlalchemy.orm import Session, scoped_session

        scoped = factory if isinstance(factory, scoped_session) else None
        factory = getattr(factory, "session_factory", factory)  # of a scoped session
        base, given = getattr(factory, "class_", factory), getattr(factory, "kw", {})
        base = given.get("sync_session_class") or getattr(base, "sync_session_class", base)
        base = getattr(base, "class_", base)  # which may be a sessionmaker in its turn
        if not (isinstance(base, type) and issubclass(base, Session)):
            raise UsageError(
                "session_factory= takes a sessionmaker, an async_sessionmaker, a scoped_session "
                f"or a subclass of Session, not {factory!r:.60}."
            )
        options = {name: value for name, value in given.items() if name not in _NOT_TAKEN}
        return cls(base, options, given.get("bind"), scoped)


class _Lending:
    """The registry of a scoped session. Inside a handler, its session is `ctx.session`."""

    def __init__(self, own: Any) -> None:
        self._own = own

    def __call__(self) -> Any:
        return ctx.session if (ctx := _handling.get()) else self._own()

    def has(self) -> bool:
        return bool(_handling.get() or self._own.has())

    def clear(self) -> None:
        if not _handling.get():
            self._own.clear()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)


def lend_to(scoped: Any) -> Callable[[Any], AbstractContextManager[None]]:
    """Returns what to put around handlers, whose writes it would otherwise commit apart or drop."""
    if not isinstance(scoped.registry, _Lending):
        scoped.registry = _Lending(scoped.registry)
    return _lent


@contextmanager
def _lent(ctx: Any) -> Iterator[None]:
    token = _handling.set(ctx)
    try:
        yield
    finally:
        _handling.reset(token)


def may_hide_rows(connection: Connection) -> bool:
    """Whether the application has a say in what a session reads, as for soft deletes."""
    session = for_reading(connection)
    is_overridden = not session.execute.__module__.startswith(("sqlalchemy.", "sqlmodel."))
    return is_overridden or bool(session.dispatch.do_orm_execute)


def kind_on(connection: Connection) -> SessionKind:
    from sqlalchemy.orm import Session

    kind: SessionKind | None = connection.engine.get_execution_options().get(OPTION)
    return kind or SessionKind(getattr(sys.modules.get("sqlmodel"), "Session", Session), {})


def for_reading(connection: Connection) -> "Session":
    kind = kind_on(connection)
    session = kind.base(bind=connection, **kind.options)
    session.get_bind = lambda *_, **__: connection  # type: ignore[method-assign]
    return session
