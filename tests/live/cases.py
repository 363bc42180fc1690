"""Draws a job and the writes of an application from a seed, and judges it by a plain loop."""

import copy
import itertools
import random
import time
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass

import sqlalchemy as sa
from sqlalchemy import orm

from fanfold import App, Retry, Rows, UsageError
from tests.live import django_styles
from tests.live.outsider import Outsider, Write
from tests.live.styles import OFFSPRING, STYLES
from tests.live.tables import KEYS, tables_for
from tests.own_servers import PgBouncer
from tests.with_django import project

_WALKS = ("key", "by", "keep_together", "then")
_ACTIONS = ("deposit", "renew", "insert", "delete")
_PATIENCE_SECONDS = 60
_REFUSAL = "so the run would meet"


class WrongResult(AssertionError):
    pass


@dataclass(frozen=True)
class Case:
    style: str
    form: str
    writes: tuple[Write, ...]
    key: str = "rising"
    walk: str = "key"
    has_where: bool = True
    accounts: int = 12
    batch_size: int | None = None
    threads: int = 1
    under_django: bool = False


def styles_of(under_django):
    return django_styles.STYLES if under_django else STYLES


def draw(seed, under_django=False):
    """Seeds that follow each other go through the styles in turn."""
    styles = styles_of(under_django)
    name = list(styles)[seed % len(styles)]
    style, chance = styles[name], random.Random(seed)
    form, accounts = chance.choice(style.forms), chance.randrange(8, 30)
    # Few writes at a time, since a batch that is redone for one hides what another would do.
    numbers = chance.sample([n for n in range(1, accounts) if n % 4 != 3], chance.randint(1, 3))
    return Case(
        style=name,
        form=form,
        writes=tuple(Write(chance.choices(_ACTIONS, (3, 2, 1, 1))[0], n) for n in numbers),
        key=chance.choice(django_styles.KEYS if under_django else list(KEYS)),
        walk=style.walk or chance.choice(("key", "then") if form == "group by" else _WALKS),
        has_where=chance.random() < 0.7,
        accounts=accounts,
        batch_size=chance.choice((None, 3, 7)),
        threads=chance.choice((1, 1, 3)),
        under_django=under_django,
    )


def _source(case, tables):
    if case.under_django:
        return django_styles.source(case, tables)
    accounts, owners, Account = tables.accounts, tables.owners, tables.Account
    total = sa.func.sum(accounts.c.cents).label("cents")
    of = {
        "table": accounts,
        "name": accounts.name,
        "join": sa.select(accounts, owners.c.cents.label("owner_cents")).join_from(
            accounts, owners
        ),
        "group by": sa.select(accounts.c.owner_id, total).group_by(accounts.c.owner_id),
        "model": Account,
        "model join": sa.select(Account).join(Account.owner),
        "joinedload": sa.select(Account).options(orm.joinedload(Account.owner)),
        "selectinload": sa.select(Account).options(orm.selectinload(Account.owner)),
    }[case.form]
    options = {"by": {"by": ["tier"]}, "keep_together": {"keep_together": "owner_id"}}

    def rows(**wanted):
        wanted |= {"state": "due"} if case.has_where else {}
        if case.form == "name":
            where = " AND ".join(f"{column} = {value!r}" for column, value in wanted.items())
        else:
            where = sa.and_(True, *(accounts.c[name] == value for name, value in wanted.items()))
        return Rows(of, where=where if wanted else None, **options.get(case.walk, {}))

    return (
        Rows(owners).then(lambda owner: rows(owner_id=owner.id)) if case.walk == "then" else rows()
    )


def _serial_outcomes(case, tables, before, outsider):
    """What a plain loop could leave. Each outside write came before its account's turn.

    There are two liberties. An account that was inserted in mid-run may be met or not. And a job
    that only reads an account may have had its turn just before the account left the source.
    """
    style = styles_of(case.under_django)[case.style]
    written = copy.deepcopy(before)
    outsider.replay(*written)

    def members(accounts):
        return {n for n, each in accounts.items() if each["state"] == "due" or not case.has_where}

    certain = members(before[0]) & members(written[0])
    optional = members(written[0]) - certain
    if not style.writes_source:
        optional |= members(before[0]) - certain
    for count in range(len(optional) + 1):
        for met in itertools.combinations(optional, count):
            accounts, owners = copy.deepcopy(written)
            for number in sorted(certain.union(met)):
                style.serial(tables, accounts.get(number) or before[0][number], accounts, owners)
            yield accounts, owners


def _differences(found, expected):
    return [
        f"{what} {n} is {ours.get(n)}, and not {theirs.get(n)}"
        for what, ours, theirs in zip(("account", "owner"), found, expected, strict=True)
        for n in sorted(ours.keys() | theirs.keys())
        if ours.get(n) != theirs.get(n)
    ]


class Judge:
    def __init__(self, app, engine):
        self._app, self._engine = app, engine
        self._names = (f"job{n}" for n in itertools.count())
        self.outside_writes = self.refusals = 0

    def check(self, case):
        """Raises WrongResult unless it equals a plain loop, or was refused and wrote nothing."""
        style, tables = styles_of(case.under_django)[case.style], tables_for(case.key)
        tables.fill(self._engine, range(1, case.accounts))
        before = tables.read(self._engine)
        outsider = Outsider(self._engine, tables, case.writes, style.deposit)
        error = self._run(case, tables, outsider)
        found = tables.read(self._engine)
        self.outside_writes += len(outsider.made)
        if error is None:
            allowed = _serial_outcomes(case, tables, before, outsider)
        elif style.may_be_refused and _REFUSAL in error:
            self.refusals += 1
            outsider.replay(*before)
            for number in self._harmless_parents(case, tables):
                style.serial(tables, before[0][number], *before)
            allowed = [before]
        else:
            raise AssertionError(f"{case} failed: {error}")
        if wrong := min((_differences(found, each) for each in allowed), key=len):
            ending = f"was refused ({error})" if error else "succeeded"
            raise WrongResult("\n  ".join([f"{case} {ending} after {outsider.made}:", *wrong[:4]]))

    def _harmless_parents(self, case, tables):
        """The accounts whose new rows lie past the source's end, where the run cannot meet them.

        Such a key looks like a rising one, so its batch may commit before a later one is refused.
        A UUID is plainly random, and gets no such excuse.
        """
        if case.key == "uuid" or not case.style.startswith("insert"):
            return []
        accounts, old = tables.accounts, tables.accounts.alias()
        key = accounts.primary_key.columns[0]
        end = sa.select(sa.func.max(old.c[key.name])).where(old.c.number < OFFSPRING)
        end = end.where(old.c.state == "due") if case.has_where else end
        is_new = accounts.c.number.between(OFFSPRING, 2 * OFFSPRING)
        query = sa.select(accounts.c.number).where(is_new, key > end.scalar_subquery())
        step = OFFSPRING + (case.style == "insert for another parent")
        with self._engine.connect() as db:
            return [number - step for number in db.scalars(query)]

    def _run(self, case, tables, outsider):
        """Returns the error, if there is one."""
        deadline = time.monotonic() + _PATIENCE_SECONDS

        def watch(run_id):
            assert time.monotonic() < deadline, f"{case} does not end"

        @self._app.job(
            name=next(self._names),
            over=_source(case, tables),
            batch_size=case.batch_size,
            retry=Retry(attempts=1),  # meeting another writer must cost no attempt
        )
        def job(batch, ctx):
            styles_of(case.under_django)[case.style].handler(tables, batch, ctx, outsider.pause)

        try:
            run = self._app.run(job, threads=case.threads, watch=watch)
        except UsageError as error:
            return repr(error)
        return None if run.state == "succeeded" else f"{run}: {run.error}"


@contextmanager
def judge_on(url, through_pgbouncer=False, under_django=False):
    """Behind a pooler the guard has another way to compare, which needs no second connection."""
    with ExitStack() as stack:
        engine = sa.create_engine(url)
        stack.callback(engine.dispose)
        if through_pgbouncer:
            url = stack.enter_context(PgBouncer(url, pool_size=5)).url
        app = project.app_on(url) if under_django else closing(App(url))
        yield Judge(stack.enter_context(app), engine)
