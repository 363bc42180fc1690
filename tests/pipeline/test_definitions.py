"""Mistakes are refused when a job or an app is defined, with the cure."""

import subprocess
import sys

import pytest
from pydantic import BaseModel

from fanfold import App, Every, Range, UsageError


class Needs(BaseModel):
    text: str


async def coroutine(ctx):
    pass


def generator(ctx):
    yield


@pytest.mark.parametrize(
    "options, handler, message",
    [
        ({"concurency": 2}, print, "Did you mean 'concurrency'"),
        ({"concurrency": 0}, print, "concurrency: Input should be greater than or equal to 1"),
        ({"over": [1, 2]}, print, r"takes Rows\(...\), Items"),
        ({"behind": "later"}, print, "'all', 'merge', 'skip' or 'replace'"),
        ({"writes_to": "ledgr"}, lambda ctx: None, "Did you mean 'ledger'"),
        ({"timeout": "1h"}, print, "number of seconds"),
        ({}, coroutine, "ordinary function"),
        ({}, generator, "ordinary function"),
        ({"over": Range(0, 1)}, lambda ctx: None, r"fn\(batch, ctx\)"),
        ({"schedule": Every(5), "params": Needs}, lambda ctx: None, "need defaults"),
        ({"name": "taken"}, lambda ctx: None, "Two jobs"),
    ],
)
def test_a_bad_job_is_refused(options, handler, message):
    app = App(databases={"ledger": "sqlite:///ledger.db"})
    app.job(name="taken")(lambda ctx: None)
    with pytest.raises(UsageError, match=message):
        app.job(**{"name": "job", **options})(handler)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"database_url": "localhost:hunter2"}, "malformed"),
        ({"database_url": "oracle://u:hunter2@localhost/db"}, "not on 'oracle'"),
        ({"database_url": "postgresql://u:p@hunter2@localhost/db"}, "%40"),
        ({"database_url": "sqlite://"}, "in memory"),
        ({"namespace": "two words"}, "namespace"),
    ],
)
def test_a_bad_setting_is_refused_without_its_secret(arguments, message):
    with pytest.raises(UsageError, match=message) as refusal:
        App(**arguments)
    assert "hunter2" not in str(refusal.value)


def test_params_have_a_limit(new_database, make_app):
    app = make_app(new_database("sqlite", migrated=True))
    app.job(name="big", params=Needs)(lambda ctx: None)
    with pytest.raises(UsageError, match="the limit is 262,144"):
        app.trigger("big", {"text": "x" * 300_000})


def test_defining_an_app_opens_nothing(tmp_path):
    code = "import fanfold; fanfold.App().job(name='a')(lambda ctx: None)"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    assert list(tmp_path.iterdir()) == []
