"""What the benchmarks share: their options, a database, and the stopwatch."""

import argparse
import time
from contextlib import contextmanager

import sqlalchemy as sa

from benchmarks.work import NOW, results
from tests import servers

_POLL_SECONDS = 0.2
_QUICK_SHRINK = 20


def parser_for(description, with_delay=False):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--quick",
        dest="shrink",
        action="store_const",
        const=_QUICK_SHRINK,
        default=1,
        help="a twentieth of the rows, to see that it works",
    )
    parser.add_argument(
        "--keep",
        action="store_true",
        help="keep the loaded tables for next time, in a database named fanfold_bench_*",
    )
    parser.add_argument(
        "--explain", action="store_true", help="show how each of Fanfold's laps used its threads"
    )
    if with_delay:
        parser.add_argument(
            "--delay",
            type=positive(float),
            metavar="MS",
            help="add this to each round trip to PostgreSQL and RabbitMQ",
        )
    return parser


def names_from(known):
    """An option's type: names, or beginnings of names, with commas between."""

    def parse(text):
        chosen = []
        for given in text.split(","):
            found = [given] if given in known else [n for n in known if n.startswith(given)]
            if not found:
                raise argparse.ArgumentTypeError(f"{given!r} is none of {', '.join(known)}")
            chosen += found
        return [name for name in known if name in chosen]

    return parse


def positive(kind):
    def number(text):
        if not kind(text) > 0:
            raise argparse.ArgumentTypeError(f"{text} is not above zero")
        return kind(text)

    return number


def find_server(kind):
    if url := servers.find(kind):
        return url
    raise SystemExit(f"There is {servers.absence(kind)}.")


def url_of(engine):
    return engine.url.render_as_string(hide_password=False)


@contextmanager
def database(kind, name, keep):
    """An engine on a database with a table of results, and none of Fanfold's own."""
    find_server(kind)
    with _kept(kind, name) if keep else servers.empty_database(kind, None) as url:
        engine = sa.create_engine(url)
        try:
            with engine.begin() as connection:
                for table in sa.inspect(connection).get_table_names():
                    if table.startswith(("fanfold_", "alembic_", results.name)):
                        connection.exec_driver_sql(f"DROP TABLE {table}")
                results.create(connection)
            yield engine
        finally:
            engine.dispose()


@contextmanager
def _kept(kind, name):
    name = f"fanfold_bench_{name}"
    admin = sa.create_engine(find_server(kind), isolation_level="AUTOCOMMIT", poolclass=sa.NullPool)
    listing = "SELECT datname FROM pg_database" if kind == "postgres" else "SHOW DATABASES"
    with admin.connect() as connection:
        if name not in connection.exec_driver_sql(listing).scalars().all():
            connection.exec_driver_sql(f"CREATE DATABASE {name}")
    yield admin.url.set(database=name)


def read(engine, query):
    with engine.connect() as connection:
        return connection.execute(query).all()


class Lap:
    """Timed on the database's clock, to the stamp on the last result: polling adds nothing."""

    def __init__(self, engine, facts):
        self._engine, self._facts = engine, facts
        empty = "DELETE FROM" if engine.dialect.name == "sqlite" else "TRUNCATE"
        with engine.begin() as connection:
            connection.exec_driver_sql(f"{empty} {results.name}")
        with engine.connect() as connection:
            self.began = connection.scalar(sa.select(NOW))
        self._began_here = time.monotonic()

    @property
    def elapsed(self):
        return time.monotonic() - self._began_here

    def wait(self, cutoff, watch=lambda: None):
        """Whether every row was done before the cutoff. `watch` is called between looks."""
        while self._totals()[0] < self._facts.rows:
            if self.elapsed > cutoff:
                return False
            watch()
            time.sleep(_POLL_SECONDS)
        return True

    def seconds(self):
        rows, total, last = self._totals()
        if (rows, total) != (self._facts.rows, self._facts.total):
            raise SystemExit(
                f"Wrong totals: {rows:,} rows that sum to {total:,}, where the table has "
                f"{self._facts.rows:,} that sum to {self._facts.total:,}."
            )
        return last - self.began

    def _totals(self):
        sums = (sa.func.sum(results.c.rows_done), sa.func.sum(results.c.total))
        ((rows, total, last),) = read(self._engine, sa.select(*sums, sa.func.max(results.c.at)))
        return int(rows or 0), int(total or 0), last
