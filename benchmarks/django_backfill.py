"""The same backfill under Django and on SQLAlchemy's ORM, in each way of writing it."""

import gc
import statistics
import time
from contextlib import closing

import sqlalchemy as sa
from sqlalchemy import orm

from tests.with_django import project

# isort: split
from django.db import models
from django.db.models.functions import Lower

from benchmarks import rig
from fanfold import App, Rows

ROWS = 40_000
LAPS = 3


class Member(models.Model):
    name = models.CharField(max_length=100)
    email = models.CharField(max_length=200)
    joined = models.DateTimeField()
    cents = models.BigIntegerField()
    login = models.CharField(max_length=200, null=True)

    class Meta:
        app_label, db_table = "shop", "members"


@orm.registry().mapped
class Mapped:
    __tablename__ = "members"
    id = sa.Column(sa.BigInteger, primary_key=True)
    name = sa.Column(sa.String(100))
    email = sa.Column(sa.String(200))
    joined = sa.Column(sa.DateTime(timezone=True))
    cents = sa.Column(sa.BigInteger)
    login = sa.Column(sa.String(200))


def assign(batch, ctx):
    for member in batch:
        member.login = member.email.lower()


def save(batch, ctx):
    for member in batch:
        member.login = member.email.lower()
        member.save(update_fields=["login"])


def flush_each(batch, ctx):
    for member in batch:
        member.login = member.email.lower()
        ctx.session.flush()


def bulk_update(batch, ctx):
    assign(batch, ctx)
    Member.objects.bulk_update(batch, ["login"], batch_size=500)


def ctx_update(model):
    def handler(batch, ctx):
        ctx.update(model, [{"id": each.id, "login": each.email.lower()} for each in batch])

    return handler


def queryset_update(batch, ctx):
    batch.queryset.update(login=Lower("email"))


def where_update(batch, ctx):
    ctx.db.execute(sa.update(Mapped).where(batch.where).values(login=sa.func.lower(Mapped.email)))


# Django's handler, SQLAlchemy's, and the share of the rows that they do.
WAYS = {
    "ctx.update": (ctx_update(Member), ctx_update(Mapped), 1),
    "set-based": (queryset_update, where_update, 1),
    "each row": (save, flush_each, 0.1),
    "bulk_update": (bulk_update, assign, 0.25),
}


def lap(engine, app, job, rows):
    with engine.begin() as db:
        db.exec_driver_sql("TRUNCATE members")
        db.exec_driver_sql(
            "INSERT INTO members SELECT n, 'Member ' || n, 'Member' || n || '@Example.com', now(), "
            f"n, NULL FROM generate_series(1, {rows}) AS n"
        )
        db.exec_driver_sql("ANALYZE members")
    gc.collect()
    began = time.perf_counter()
    run = app.run(job)
    seconds = time.perf_counter() - began
    [(done,)] = rig.read(engine, sa.text("SELECT count(*) FROM members WHERE login = lower(email)"))
    if (run.items_done, done) != (rows, rows):
        raise SystemExit(f"{run} filled {done:,} of {rows:,} rows: {run.error}")
    return seconds


def main():
    parser = rig.parser_for(__doc__)
    parser.add_argument("--ways", type=rig.names_from(WAYS), default=list(WAYS))
    options = parser.parse_args()
    with (
        rig.database("postgres", "django", keep=False) as engine,
        project.app_on(rig.url_of(engine)) as under_django,
        closing(App(rig.url_of(engine), namespace="plain")) as plain,
    ):
        Mapped.__table__.create(engine)
        sides = [
            (under_django, Rows(Member.objects.filter(login=None))),
            (plain, Rows(Mapped, where=Mapped.login.is_(None))),
        ]
        print(f"{'':12} {'rows':>7} {'Django':>8} {'SQLAlchemy':>11} {'ratio':>6}")
        for way in options.ways:
            *handlers, share = WAYS[way]
            rows = int(ROWS * share) // options.shrink
            jobs = [
                (app, app.job(name=way.replace(" ", "_"), over=over)(handler))
                for (app, over), handler in zip(sides, handlers, strict=True)
            ]
            laps = [[lap(engine, *job, rows) for job in jobs] for _ in range(LAPS)]
            ours, theirs = map(statistics.median, zip(*laps, strict=True))
            print(
                f"{way:12} {rows:7,} {ours:7.2f}s {theirs:10.2f}s {ours / theirs:6.2f}", flush=True
            )


if __name__ == "__main__":
    main()
