import pytest
import sqlalchemy as sa

tables = sa.MetaData()
accounts = sa.Table(
    "accounts",
    tables,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("cents", sa.Integer, nullable=False),
    sa.Column("api_token", sa.String(20)),
)
ledger = sa.Table(
    "ledger",
    tables,
    sa.Column("id", sa.Integer, primary_key=True),
    sa.Column("account", sa.Integer, nullable=False, unique=True),
    sa.Column("api_token", sa.String(20)),
)
ROWS = 400


def fill(engine):
    tables.create_all(engine)
    with engine.begin() as connection:
        connection.execute(accounts.insert(), [{"id": n, "cents": 10 * n} for n in range(ROWS)])


def contents(engine):
    """Every row of every table, Fanfold's included."""
    with engine.connect() as connection:
        names = sa.inspect(connection).get_table_names()
        read = {name: connection.exec_driver_sql(f"SELECT * FROM {name}").all() for name in names}
    return {name: sorted(map(repr, rows)) for name, rows in read.items()}


@pytest.fixture
def rehearse(app):
    """Call with a handler and a job's options. It checks that the dry run has changed nothing."""
    fill(app.engine())

    def rehearse(handler, limit=None, slot=None, **options):
        name = f"job{len(app.deployment.jobs)}"
        job = handler if hasattr(handler, "hooks") else app.job(name=name, **options)(handler)
        before = contents(app.engine())
        report = app.run(job, dry_run=True, limit=limit, slot=slot)
        assert contents(app.engine()) == before
        return report

    return rehearse
