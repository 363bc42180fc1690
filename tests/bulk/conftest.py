import pytest
import sqlalchemy as sa

from fanfold import Retry
from fanfold_workers.sql.bulk import writer


@pytest.fixture
def call(app):
    """Call with a function of `ctx`, to run it as a plain job and get what it returns."""

    def run(function):
        results = []

        @app.job(name=f"job{len(app.deployment.jobs)}", retry=Retry(attempts=1))
        def job(ctx):
            results.append(function(ctx))

        ended = app.run(job, threads=1)
        assert ended.state == "succeeded", ended.error
        return results[-1]

    return run


@pytest.fixture
def sql(app):
    """Call with statements, to commit them and get the rows of the last."""

    def run(*statements):
        with app.engine().begin() as connection:
            for each in statements:
                result = connection.execute(sa.text(each) if isinstance(each, str) else each)
            return list(map(tuple, result)) if result.returns_rows else None

    return run


@pytest.fixture
def carried(monkeypatch):
    """The number of rows in each statement that carried many."""
    counts, send = [], writer._send

    def counting(template, carrier, packed, values, cursor):
        if is_sent := send(template, carrier, packed, values, cursor):
            counts.append(len(values[0]))
        return is_sent

    monkeypatch.setattr(writer, "_send", counting)
    return counts
