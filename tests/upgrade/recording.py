"""The rows that release 0.1.0 left in its tables: one to a line, without their NULLs.

There is a recording for each kind of database, which `record.py` made.
"""

import json
import re
import time
from pathlib import Path

import sqlalchemy as sa
from alembic import command
from alembic.config import Config

from tests.upgrade import jobs

FOLDER = Path(__file__).parent / "recordings"
# In a traceback or a SQLite URL.
_LOCAL_FOLDER = re.compile(r'(?:(?<=File \\")|(?<=sqlite:///))/[^"]*?/(?=fanfold_|tests/)')
_DOWNTIME_SECONDS = 30  # longer than a lease, and shorter than a run holds back
# No migration makes this one, since it lives in the databases that jobs write to.
_RECEIPTS = """
    CREATE TABLE fanfold_receipts (
        run_token VARCHAR(32) NOT NULL,
        shard_id BIGINT NOT NULL,
        epoch BIGINT NOT NULL DEFAULT 0,
        {cursor} {text},
        done BIGINT NOT NULL DEFAULT 0,
        counters {text},
        checkpoints BIGINT NOT NULL DEFAULT 0,
        created_at DOUBLE PRECISION NOT NULL,
        PRIMARY KEY (run_token, shard_id)
    )
"""


def save(kind, engines):
    lines = [{"recorded_at": time.time()}]
    for database, engine in engines.items():
        found = sa.MetaData()
        found.reflect(engine)
        with engine.connect() as db:
            for name, table in sorted(found.tables.items()):
                if name != "fanfold_version":
                    lines += [[database, name, row] for row in _rows_of(db, table)]
    text = "".join(f"{json.dumps(line)}\n" for line in lines)
    (FOLDER / f"{kind}.jsonl").write_text(_LOCAL_FOLDER.sub("", text))


def _rows_of(db, table):
    """JSON is taken as its text. A count of 0 is left to its column's default."""
    columns = [sa.cast(c, sa.Text) if isinstance(c.type, sa.JSON) else c for c in table.c]
    for row in db.execute(sa.select(*columns).order_by(*table.primary_key)):
        yield {
            column.name: float(value) if isinstance(column.type, sa.Float) else value
            for column, value in zip(table.c, row, strict=True)
            if value is not None and not (value == 0 and column.server_default)
        }


def restore(kind, engines):
    """Make the tables and rows again, as if the old fleet had been killed a moment ago."""
    heading, *lines = map(json.loads, (FOLDER / f"{kind}.jsonl").read_text().splitlines())
    shift = time.time() - _DOWNTIME_SECONDS - heading["recorded_at"]
    for database, engine in engines.items():
        jobs.metadata.create_all(engine)
        with engine.begin() as db:
            _create_first_tables(db) if database == "own" else _create_receipts(db)
            for place, name, row in lines:
                if place == database:
                    row = {
                        key: value + shift if _is_time(value) else value
                        for key, value in row.items()
                    }
                    db.execute(sa.table(name, *map(sa.column, row)).insert(), row)
            if (kind, database) == ("postgres", "own"):
                for name in ("fanfold_jobs", "fanfold_runs", "fanfold_shards", "fanfold_alerts"):
                    db.exec_driver_sql(f"SELECT setval('{name}_id_seq', max(id)) FROM {name}")


def _is_time(value):
    """Seconds since 1970, but not the -1 and 1e12 that stood for states."""
    return isinstance(value, float) and 1e9 < value < 1e11


def _create_first_tables(db):
    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", "fanfold_shared.store:migrations")
    command.upgrade(config, "0001")


def _create_receipts(db):
    text = "LONGTEXT" if db.dialect.name == "mysql" else "TEXT"
    cursor = db.dialect.identifier_preparer.quote_identifier("cursor")
    db.exec_driver_sql(_RECEIPTS.format(cursor=cursor, text=text))
