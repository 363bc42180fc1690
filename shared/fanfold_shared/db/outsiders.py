"""Tells whether anyone but Fanfold is using a database server. It needs no privilege."""

from sqlalchemy import text

from fanfold_shared.db.database import Database

# Where a session's doings are hidden from this user, it counts as busy.
_POSTGRES = text("""
    SELECT count(*) FROM pg_stat_activity
    WHERE datname IS NOT NULL AND usesysid IS NOT NULL AND application_name NOT LIKE 'fanfold-%'
      AND coalesce(backend_type, 'client backend') = 'client backend'
      AND coalesce(state <> 'idle' OR state_change > now() - interval '1 s', true)
""")
_MYSQL_SEEN = text("""
    SELECT count(*), count(CASE WHEN IS_FREE_LOCK(CONCAT('fanfold-', id))
        AND (command IN ('Query', 'Execute') OR command = 'Sleep' AND time < 1) THEN 1 END)
    FROM information_schema.processlist WHERE host <> '' AND user <> 'unauthenticated user'
""")
_MYSQL_ALL = text("SHOW GLOBAL STATUS LIKE 'Threads_connected'")


def are_busy(database: Database) -> bool:
    with database.reading() as connection:
        if database.is_postgres:
            return bool(connection.scalar(_POSTGRES))
        _, before = connection.execute(_MYSQL_ALL).one()
        seen, busy = connection.execute(_MYSQL_SEEN).one()
        _, after = connection.execute(_MYSQL_ALL).one()
    return bool(busy or seen < min(int(before), int(after)))
