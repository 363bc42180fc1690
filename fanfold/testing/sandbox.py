"""Points an app at a test's databases for a while, and away from those it is configured with."""

import shutil
import tempfile
import uuid
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import URL, Engine

from fanfold.app import App, Params
from fanfold.run import Run
from fanfold.testing import doubles
from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.model.jobs import Job
from fanfold_shared.model.settings import Settings
from fanfold_shared.runtime.deployment import Deployment
from fanfold_shared.schedules.slots import When
from fanfold_shared.sources import Rows, Source

Fixture = str | URL | Engine
# By name. The name None, or a fixture by itself, stands for the app's own database.
Fixtures = Mapping[str | None, Fixture] | Mapping[str, Fixture] | Fixture | None


def run(
    job: Job, slot: When | None = None, params: Params = None, databases: Fixtures = None
) -> Run:
    """Do one run of the job on the given databases, and return it when it has ended.

    Its batches are tiny and get cut. Each is rolled back once and done again, as is each hook.
    """
    if not isinstance(job, Job):
        raise UsageError(f"testing.run takes a job made by @app.job, not {job!r:.60}.")
    fixtures = urls_of(databases)
    over = job.options.over
    needed = {job.options.writes_to} - {None}
    if isinstance(over, Source) and (over.db or isinstance(over, Rows)):
        needed.add(over.db)
    if job.app.deployment.unit_of_work:  # a framework has test databases of its own
        needed = set()
    for name in needed - fixtures.keys():
        which = "the app's own database" if name is None else f"the database {name!r}"
        raise UsageError(
            f"Job {job.name!r} uses {which}, and a test never touches the configured one. "
            f'Pass a fixture, as in databases={{{name!r}: "sqlite:///fixture.db"}}.'
        )
    with sandboxed(job.app, fixtures, doubles.rough) as app:
        return app.get_run(app.run(job.name, params, slot=slot, threads=1).id)


def urls_of(databases: Fixtures) -> dict[str | None, str]:
    given = databases if isinstance(databases, Mapping) else {None: databases} if databases else {}
    return {name: _url_of(fixture) for name, fixture in given.items()}


def _url_of(fixture: Fixture) -> str:
    url = fixture.url if isinstance(fixture, Engine) else fixture
    return url.render_as_string(hide_password=False) if isinstance(url, URL) else url


@contextmanager
def sandboxed(
    app: App, fixtures: Mapping[str | None, str], double: Callable[[Job], Job]
) -> Iterator[App]:
    """The app itself is changed, since handlers reach it too, by `app.engine` and `app.trigger`."""
    names = app.deployment.databases.names
    for name in fixtures.keys() - {None, *names}:
        raise unknown("database", name, names)
    folder = Path(tempfile.mkdtemp(prefix="fanfold-"))

    def url(name: str | None, number: int) -> str:
        return fixtures.get(name) or f"sqlite:///{folder / str(number)}.db"

    # Constructed, so that nothing comes from the environment.
    settings = Settings.model_construct(database_url=url(None, 0), namespace=uuid.uuid4().hex)
    named = {name: url(name, n) for n, name in enumerate(names, 1)}
    deployment = Deployment(settings, named, sessions=app.deployment.databases.sessions)
    deployment.around_batch = app.deployment.around_batch
    deployment.jobs |= {name: double(job) for name, job in app.deployment.jobs.items()}
    # The files last for as long as a Run can read them.
    weakref.finalize(deployment.databases.own, shutil.rmtree, folder, ignore_errors=True)
    configured = vars(app).copy()
    vars(app).pop("store", None)
    app.deployment = deployment
    try:
        yield app
    finally:
        app.close()
        vars(app).update(configured)
