"""The application's kind of ORM session, with its class, listeners and options."""

import sys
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


class SessionKind(NamedTuple):
    base: "type[Session]"
    options: dict[str, Any]
    bind: Any = None  # the engine of the application's own sessions

    @classmethod
    def of(cls, factory: Any) -> "SessionKind":
        from sqlalchemy.orm import Session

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
        return cls(base, options, given.get("bind"))


def is_the_applications(connection: Connection) -> bool:
    return OPTION in connection.engine.get_execution_options()


def kind_on(connection: Connection) -> SessionKind:
    from sqlalchemy.orm import Session

    kind: SessionKind | None = connection.engine.get_execution_options().get(OPTION)
    return kind or SessionKind(getattr(sys.modules.get("sqlmodel"), "Session", Session), {})


def for_reading(connection: Connection) -> "Session":
    kind = kind_on(connection)
    session = kind.base(bind=connection, **kind.options)
    session.get_bind = lambda *_, **__: connection  # type: ignore[method-assign]
    return session
