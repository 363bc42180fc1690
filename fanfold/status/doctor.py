"""The checks of `fanfold doctor`: databases, broker, schema, fleet and jobs, with cures."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel

from fanfold.app import App
from fanfold.status import plan_preview, reasons
from fanfold.status.fleet_state import read_fleet
from fanfold.status.models import Reason, Text
from fanfold_shared.db import lag, writers
from fanfold_shared.db.database import Database
from fanfold_shared.model import lanes
from fanfold_shared.model.error_text import in_words
from fanfold_shared.model.errors import Unreachable, UsageError
from fanfold_shared.model.jobs import Job
from fanfold_shared.sources import Source
from fanfold_shared.store import live_code, migrate, registry
from fanfold_shared.store.reports import fleet as fleet_reports

_BROKER_SECONDS = 10.0
_NO_SHARD = 0  # no shard has this id, so a planner ignores the test message


class Check(BaseModel):
    name: str
    outcome: Literal["ok", "warning", "fault"]
    message: Text
    cure: Text | None = None


class Examination(BaseModel):
    ok: bool
    checks: list[Check]


def examine(app: App) -> Examination:
    """Run every check. This writes nothing, and does not create Fanfold's tables."""
    databases = app.deployment.databases
    own = _database("database", databases.own)
    checks = [own, *(_database(f"database {name}", databases[name]) for name in databases.names)]
    checks.append(_broker(app))
    if own.outcome == "ok":
        checks.append(schema := _schema(databases.own))
        if schema.outcome == "ok":
            checks += _fleet(app)
        checks += [_source(app, job) for job in app.deployment.jobs.values() if not job.is_plain]
        checks += filter(None, map(_replica_lag, databases.distinct()))
        if any(job.names_window for job in app.deployment.jobs.values()):
            checks += filter(None, map(_open_writers, databases.distinct()))
    return Examination(ok=all(check.outcome != "fault" for check in checks), checks=checks)


def _ok(name: str, message: str) -> Check:
    return Check(name=name, outcome="ok", message=message)


def _fault(name: str, message: str, cure: str) -> Check:
    return Check(name=name, outcome="fault", message=message, cure=cure)


def _because(name: str, reason: Reason) -> Check:
    return _fault(name, reason.message, reason.cure)


def _database(name: str, database: Database) -> Check:
    try:
        with database.reading() as connection:
            fleet_reports.now(connection)
    except Exception as error:
        return _fault(name, in_words(error), "Start the database, or correct its URL.")
    return _ok(name, f"{database} answers.")


def _open_writers(database: Database) -> Check | None:
    """Check the privilege to see open transactions, which a job that uses its window waits for."""
    try:
        if not database.is_sqlite:
            writers.open_since(database, 0)
    except UsageError as error:
        return _fault("windows", str(error), "Grant that, and retry the runs that it failed.")
    except Unreachable:  # the check of the database reports this
        pass
    return None


def _replica_lag(database: Database) -> Check | None:
    with suppress(Unreachable):  # the check of the database reports this
        if grant := lag.missing_grant(database):
            message = f"Jobs cannot slow down for the replicas of {database}: their lag is hidden."
            return Check(name="replicas", outcome="warning", message=message, cure=f"Run: {grant}")
    return None


def _schema(database: Database) -> Check:
    with database.reading() as connection:
        version = migrate.version_of(connection)
    if version == migrate.HEAD:
        return _ok("schema", f"The tables are at version {version}.")
    if version is None:
        cure = "Start `fanfold serve`, which sets them up, or run `fanfold migrate`."
        return _fault("schema", "Fanfold has no tables here, so no process has started.", cure)
    message = f"The tables are at version {version}, and this code needs {migrate.HEAD}."
    cure = "Run `fanfold migrate`." if version in migrate.KNOWN else "Upgrade Fanfold."
    return _fault("schema", message, cure)


def _broker(app: App) -> Check:
    if not app.deployment.settings.broker_url:
        return _ok("broker", "None is set, so processes poll the database.")
    cure = "Check FANFOLD_BROKER_URL, that RabbitMQ is up, and `rabbitmq-diagnostics alarms`."
    try:
        transport = app.deployment.open_store().transport
    except UsageError as error:
        return _fault("broker", str(error), cure)
    try:
        transport.publish(lanes.PLAN, [_NO_SHARD])
        if transport.flush(_BROKER_SECONDS):
            return _ok("broker", "It confirmed a message.")
        return _fault("broker", transport.problem or "It did not confirm a message.", cure)
    finally:
        transport.close()


def _fleet(app: App) -> Iterator[Check]:
    jobs = app.deployment.jobs.values()
    with read_fleet(app.store) as fleet:
        if fleet.leader:
            yield _ok("leader", f"{fleet.leader} leads.")
        else:
            yield _because("leader", reasons.NO_TICKER)
        if threads := fleet.live.threads(lanes.PLAN):
            yield _ok("planners", f"Threads: {threads}.")
        elif not jobs or not all(job.is_plain for job in jobs):
            yield _because("planners", reasons.unserved(lanes.PLAN))
        queues = {job.options.queue for job in jobs} | {queue.name for queue in fleet.queues()}
        for queue in sorted(queues or {"default"}):
            name, lane = f"queue {queue}", lanes.for_queue(queue)
            serving = fleet.live.serving(lane)
            own = {job.name for job in jobs if job.options.queue == queue}
            if not serving:
                yield _because(name, reasons.unserved(lane))
            elif lacking := sorted(own - fleet_reports.jobs_known_to(fleet.connection, serving)):
                message = f"No worker's code has {', '.join(lacking[:10])}."
                yield _fault(name, message, "Restart the workers with this code.")
            else:
                yield _ok(name, f"Workers: {len(serving)}. Threads: {fleet.live.threads(lane)}.")
        for reason in (*reasons.broker_problems(fleet), *reasons.silent_nodes(fleet, fleet.nodes)):
            yield _because("processes", reason)
    for name, (newest, other, settings) in live_code.disagreements(app.store).items():
        message = (
            f"Live processes disagree on its {', '.join(settings)}. Process {newest.pid} on "
            f"{newest.host} started last and is obeyed, and process {other.pid} on "
            f"{other.host} is not."
        )
        yield _fault(f"code of {name}", message, "Finish the deploy: stop those with the old code.")
    for row in registry.listed(app.store):
        if row.problem:
            yield _fault(f"schedule {row.name}", row.problem, "See `fanfold schedule --help`.")


def _source(app: App, job: Job) -> Check:
    name, over = f"job {job.name}", job.options.over
    cure = f"Look at it with `fanfold plan {job.name}`."
    if not isinstance(over, Source):
        try:
            job.dump_params(None)
        except UsageError:
            message = "Its source depends on params that have no default, and was not checked."
            return Check(name=name, outcome="warning", message=message, cure=cure)
    try:
        source = over if isinstance(over, Source) else plan_preview.source_now(app, job)
        walk = plan_preview.walk_over(source, app, job)
        walk.check()
        index, advice = walk.indexing()
    except Exception as error:  # the source may be the app's own code
        return _fault(name, in_words(error), "Mend the job's over=, or its table.")
    if advice:
        message = f"No index serves the columns that {source.shape} is cut by."
        return Check(name=name, outcome="warning", message=message, cure=advice)
    return _ok(name, f"{source.shape} can be walked{f', by {index}' if index else ''}.")
