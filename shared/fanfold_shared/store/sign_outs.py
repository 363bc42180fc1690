"""The dashboard's sessions that were ended before their time.

It is the ends that are stored, so that signing in needs no write, which on SQLite could wait long.
"""

from contextlib import suppress

from sqlalchemy import delete, exc, insert, select

from fanfold_shared.db.clock import NOW
from fanfold_shared.db.faults import again_after_disconnect
from fanfold_shared.store.core import Store
from fanfold_shared.store.schema import sign_outs

_MARGIN_SECONDS = 86_400  # a session expires by a web server's clock, which may be behind


def record(store: Store, session: str, expires_at: float) -> None:
    with suppress(exc.IntegrityError), store.change() as change:  # it has been ended already
        change.execute(delete(sign_outs).where(sign_outs.c.expires_at < NOW - _MARGIN_SECONDS))
        change.execute(insert(sign_outs).values(session=session, expires_at=expires_at))


@again_after_disconnect
def has_ended(store: Store, session: str) -> bool:
    with store.reading() as connection:
        return connection.scalar(select(sign_outs).filter_by(session=session)) is not None
