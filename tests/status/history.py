"""Long histories and huge runs, written straight into the tables."""

import uuid
from datetime import UTC, datetime

import sqlalchemy as sa

from fanfold_shared.sources.positions import Frame, Step, encode
from fanfold_shared.store import registry
from fanfold_shared.store.schema import runs, shards

DAY = 86_400
_POSITION = encode((Step(Frame("Rows(holdings)", ("user_id", "id"), [10**9]), (4711, 123456)),))


def register(app):
    definitions = {name: job.definition() for name, job in app.deployment.jobs.items()}
    registry.register(app.store, definitions)


def add_runs(app, job, times, *, scheduled=True, **values):
    """One run for each of these seconds since 1970, by default a success. Returns their ids."""
    job_id = registry.require(app.store, job).id
    rows = []
    for at in times:
        slot = datetime.fromtimestamp(at, UTC)
        row = dict.fromkeys(("scheduled_for", "window_start", "window_end"), slot)
        row |= dict.fromkeys(("created_at", "start_at", "started_at"), at)
        row |= {"namespace": app.store.namespace, "job_id": job_id, "token": uuid.uuid4().hex}
        row |= {"state": "succeeded", "origin": "schedule", "zone": "UTC", "queue": "default"}
        row |= {"params": "{}", "ended_at": at + 60, "slot": slot if scheduled else None}
        rows.append(row | values)
    with app.store.change() as change:
        change.execute(runs.insert(), rows)
        newest = sa.select(runs.c.id).order_by(runs.c.id.desc()).limit(len(rows))
        return sorted(change.execute(newest).scalars())


def add_shards(app, run_ids, count, *, state="done", slots=16, parent_id=None):
    """`count` shards of 100 rows for each run, spread over its first minute and some slots."""
    digits = sa.union_all(
        *(sa.select(sa.literal_column(str(n), sa.Integer).label("n")) for n in range(10))
    )
    numbers = digits.subquery()
    for _ in str(count - 1)[1:]:
        digit = digits.subquery()
        longer = sa.select((numbers.c.n * 10 + digit.c.n).label("n"))
        numbers = longer.join_from(numbers, digit, sa.true()).subquery()
    n = numbers.c.n
    began = runs.c.started_at + n * (60 / count)
    values = {
        "namespace": runs.c.namespace,
        "run_id": runs.c.id,
        "parent_id": sa.literal(parent_id, sa.BigInteger),
        **{name: sa.literal(_POSITION) for name in ("after", "upto", "cursor")},
        **{name: sa.literal(each) for name, each in _WORK.items()},
        "state": sa.literal(state),
    }
    if state != "ready":
        ended = began + 60 / count * slots
        values |= {"owner": sa.literal("host:1:abc"), "slot": n % slots, "done": sa.literal(100)}
        values |= {"started_at": began, "progressed_at": ended, "ended_at": ended}
    source = runs.join(numbers, n < count)
    query = sa.select(*values.values()).select_from(source).where(runs.c.id.in_(run_ids))
    with app.store.change() as change:
        change.execute(shards.insert().from_select(list(values), query.order_by(runs.c.id, n)))


_WORK = {"depth": 1, "kind": "work", "origin": "plan", "lane": "work.default", "size": 100}


def add_root(app, run_id):
    """The finished plan shard that a run's tree starts from. Returns its id."""
    root = {"namespace": app.store.namespace, "run_id": run_id, "state": "done", "origin": "run"}
    with app.store.change() as change:
        added = change.execute(shards.insert(), root | {"kind": "plan", "lane": "plan"})
        return added.inserted_primary_key[0]


def age(app, days):
    """Move the ends of all runs, and all alerts, into the past."""
    with app.engine().begin() as connection:
        for table, column in (("runs", "ended_at"), ("alerts", "created_at")):
            connection.execute(
                sa.text(f"UPDATE fanfold_{table} SET {column} = {column} - {days * DAY}")
            )


def count(engine, table):
    with engine.connect() as connection:
        return connection.scalar(sa.text(f"SELECT count(*) FROM fanfold_{table}"))
