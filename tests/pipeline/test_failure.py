"""Bad rows, bad handlers and outages: the rest goes on, and nothing is done twice."""

import threading
import time
from collections import Counter
from contextlib import suppress
from itertools import cycle, pairwise

import pytest
import sqlalchemy as sa

from fanfold import Items, Permanent, Range, Retry, RetryAfter, Rows
from fanfold_shared.model import limits
from tests.pipeline import bank
from tests.pipeline.bank import holdings
from tests.waiting import wait_until

QUICK = Retry(attempts=3, backoff=0)
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


def failed_shards(app, run):
    return [shard for shard in bank.shards_of(app, run) if shard.state == "failed"]


@pytest.mark.parametrize("fails_in_loop", [True, False])
def test_bad_rows_are_set_aside_and_retried_alone(app, fails_in_loop):
    bank.fill(app.engine(), 3_000)
    bad, seen = {7, 1_500, 1_501, 3_000}, []

    @app.job(over=Rows(holdings, by="account"), retry=QUICK)
    def accrue(batch, ctx):
        if not fails_in_loop:
            bank.touch(batch, ctx)
        for row in batch if fails_in_loop else reversed(batch):
            seen.append(row.id)
            if row.id in bad:
                raise ValueError(f"no rate for {row.id}")
        if fails_in_loop:
            bank.touch(batch, ctx)

    accrue.on_success(lambda ctx: bank.note(ctx, f"closed {ctx.counters['rows']}"))
    accrue.on_failure(lambda ctx: bank.note(ctx, f"failed {ctx.counters['rows']}"))
    run = app.run("accrue")
    assert (run.state, run.items_done, run.items_failed) == ("failed", 2_996, 4)
    assert bank.touches(app.engine()) == {1: 2_996, 0: 4}
    aside = failed_shards(app, run)
    assert {int(shard.label.rpartition("id=")[2]) for shard in aside} == bad
    assert all(shard.attempts == 3 and "in accrue" in shard.error for shard in aside)

    were_bad = sorted(bad)
    bad.clear()
    seen.clear()
    assert (run.retry().state, run.items_done, run.items_failed) == ("succeeded", 3_000, 0)
    assert sorted(seen) == were_bad
    assert bank.touches(app.engine()) == {1: 3_000}
    assert bank.noted(app.engine()) == ["closed 3000", "failed 2996"]


@pytest.mark.parametrize("backoff", [0, 0.06])
def test_each_row_gets_its_own_attempts_whether_on_the_spot_or_through_the_queue(app, backoff):
    calls, failures = Counter(), {3: 2, 4: 2, 5: 99, 6: 2}

    @app.job(over=Range(0, 40), retry=Retry(attempts=3, backoff=backoff), batch_size=1)
    def accrue(batch, ctx):
        [row] = batch
        calls[row] += 1
        if calls[row] <= failures.get(row, 0):
            raise ValueError("not yet")

    run = app.run("accrue", threads=1)
    assert (run.items_done, run.items_failed) == (39, 1)
    assert calls == dict.fromkeys(range(40), 1) | dict.fromkeys(failures, 3)
    assert [shard.attempts for shard in failed_shards(app, run)] == [3]


def test_attempts_made_on_the_spot_count_when_the_shard_is_handed_back(app):
    errors = cycle([ValueError("bad"), RetryAfter(0)])
    calls = []

    @app.job(over=Range(0, 1), retry=QUICK)
    def accrue(batch, ctx):
        calls.append(next(errors))
        raise calls[-1] if len(calls) < 20 else Permanent("it would go on for ever")

    assert app.run("accrue").items_failed == 1
    assert len(calls) == 5


@on_sqlite
def test_attempts_made_on_the_spot_count_when_a_shard_that_has_moved_is_handed_back(app):
    errors, calls = cycle([ValueError("bad"), RetryAfter(0)]), []

    @app.job(over=Range(0, 2), retry=QUICK, batch_size=1, concurrency=1)
    def accrue(batch, ctx):
        if batch[0] == 1:
            calls.append(next(errors))
            raise calls[-1]

    assert app.run("accrue", threads=1).items_failed == 1
    assert len(calls) == 5


def test_a_row_that_fails_at_flush_in_another_database_is_set_aside(kind, new_database, make_app):
    app = make_app(new_database("sqlite", migrated=True), databases={"ledger": new_database(kind)})
    bank.fill(app.engine("ledger"), 3)

    @app.job(over=Range(3, 300), writes_to="ledger", retry=Retry(attempts=1))
    def open_accounts(batch, ctx):
        ctx.db.execute(holdings.insert(), [{"id": n, "touched": 1} for n in batch])

    run = app.run("open_accounts")
    assert (run.items_done, run.items_failed) == (296, 1)
    assert bank.touches(app.engine("ledger")) == {0: 3, 1: 296}


@on_sqlite
def test_a_group_fails_whole(app):
    bank.fill(app.engine(), 700)

    @app.job(over=Rows(holdings, keep_together="account"))
    def accrue(batch, ctx):
        bank.touch(batch, ctx)
        if any(row.id == 20 for row in batch):
            raise Permanent

    run = app.run("accrue")
    assert (run.items_done, run.items_failed) == (690, 10)
    assert [(s.label, s.attempts) for s in failed_shards(app, run)] == [("account=20", 1)]


@on_sqlite
def test_a_parent_whose_source_cannot_be_made_is_set_aside(app):
    @app.job(over=Range(0, 100).then(lambda n: Range(0, 2 + 0 // (n - 50))), retry=QUICK)
    def count(batch, ctx):
        pass

    run = app.run("count")
    assert (run.state, run.items_done, run.items_failed) == ("failed", 198, 1)
    assert "ZeroDivisionError" in run.error


@on_sqlite
def test_backoff_is_waited_for_and_waiting_costs_no_attempt(app):
    calls = []

    @app.job(retry=Retry(attempts=3, backoff=0.1))
    def flaky(ctx):
        calls.append(time.monotonic())
        if len(calls) <= 2:
            raise OSError
        if len(calls) <= 6:
            raise RetryAfter(0.05)

    assert app.run("flaky").state == "succeeded"
    gaps = [later - earlier for earlier, later in pairwise(calls)]
    assert all(
        gap > least - 0.002 for gap, least in zip(gaps, [0.1, 0.2] + [0.05] * 4, strict=True)
    )


@on_sqlite
def test_a_service_that_takes_few_calls_at_a_time_is_got_through(app):
    @app.job(over=Range(0, 60), concurrency=1)
    def call(batch, ctx):
        for calls, _ in enumerate(batch):
            if calls == 3:
                raise RetryAfter(0)

    assert app.run("call").items_done == 60


@on_sqlite
def test_a_failed_on_success_fails_the_run_and_is_retried_alone(app):
    bank.fill(app.engine(), 10)
    is_broken = True
    accrue = app.job(name="accrue", over=Rows(holdings), retry=QUICK)(bank.touch)

    @accrue.on_success
    def close(ctx):
        bank.note(ctx, "closed")
        assert not is_broken

    run = app.run("accrue")
    assert (run.state, run.items_failed, bank.noted(app.engine())) == ("failed", 0, [])
    is_broken = False
    assert run.retry().state == "succeeded"
    assert (bank.touches(app.engine()), bank.noted(app.engine())) == ({1: 10}, ["closed"])


def leave_halfway(batch, ctx):
    for _ in batch:
        break


@pytest.mark.parametrize(
    "misuse, message",
    [
        (lambda batch, ctx: ctx.db.commit(), "ctx.db.commit() would end"),
        (lambda batch, ctx: ctx.db.execute(sa.text("/* now */ COMMIT")), "COMMIT on"),
        (lambda batch, ctx: ctx.db.get_transaction().commit(), "That commit would end"),
        (lambda batch, ctx: ctx.db.begin(), "begin_nested()"),
        (lambda batch, ctx: ctx.add("paid", 0.1), "Floats do not add up"),
        (lambda batch, ctx: [ctx.add(str(n)) for n in range(101)], "at most 100 counters"),
        (leave_halfway, "left its first pass"),
    ],
)
def test_misuse_fails_the_run_and_commits_nothing(app, misuse, message):
    bank.fill(app.engine(), 0)

    @app.job(over=Range(0, 100))
    def misbehave(batch, ctx):
        bank.note(ctx, "written")
        misuse(batch, ctx)

    run = app.run("misbehave")
    assert (run.state, run.items_done, bank.noted(app.engine())) == ("failed", 0, [])
    assert message in run.error


def test_a_swallowed_rollback_does_not_checkpoint(app, kind):
    bank.fill(app.engine(), 1)

    @app.job(retry=Retry(attempts=1))
    def swallow(ctx):
        bank.note(ctx, "first")
        if kind == "mariadb":
            ctx.session.execute(sa.select(1))
            ctx.session.rollback()
            return
        rolling_back = "OR ROLLBACK" if kind == "sqlite" else ""
        with suppress(sa.exc.IntegrityError):
            ctx.db.execute(sa.text(f"INSERT {rolling_back} INTO holdings (id) VALUES (1)"))

    assert app.run("swallow").state == "failed"
    assert bank.noted(app.engine()) == []


def test_a_session_that_rolled_back_cannot_commit_on_its_own(app):
    bank.fill(app.engine(), 20)
    conflicts = [7]

    @app.job(over=Rows(holdings), retry=QUICK)
    def accrue(batch, ctx):
        for row in batch:
            add = holdings.update().filter_by(id=row.id).values(touched=holdings.c.touched + 1)
            if row.id in conflicts:
                conflicts.clear()
                ctx.session.execute(add)
                ctx.session.rollback()
            ctx.session.execute(add)
            ctx.session.commit()

    assert app.run("accrue").state == "succeeded"
    assert bank.touches(app.engine()) == {1: 20}


@on_sqlite
def test_the_limit_on_counters_is_for_the_run_and_not_for_each_shard(app):
    app.job(name="count", over=Range(0, 400))(lambda batch, ctx: [ctx.add(str(n)) for n in batch])
    run = app.run("count")
    assert "at most 100 counters" in run.error and len(run.counters) <= limits.COUNTERS


@pytest.mark.parametrize("kind", ["postgres"])
def test_a_row_that_is_refused_at_commit_is_set_aside_alone(app):
    bank.fill(app.engine(), 300)
    with app.engine().begin() as connection:
        connection.exec_driver_sql(
            "CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS "
            "'BEGIN PERFORM 1 / (NEW.id - 50); RETURN NULL; END';"
            "CREATE CONSTRAINT TRIGGER audit AFTER UPDATE ON holdings "
            "INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION audit()"
        )
    app.job(name="accrue", over=Rows(holdings), retry=QUICK)(bank.touch)
    run = app.run("accrue", threads=2)
    assert [shard.label for shard in failed_shards(app, run)] == ["id=50"]
    assert bank.touches(app.engine()) == {1: 299, 0: 1}


@pytest.mark.parametrize("kind", ["postgres", "mariadb"])
def test_a_statement_that_times_out_gives_up_its_locks(app, kind):
    bank.fill(app.engine(), 1)
    # Computing, since MariaDB's SLEEP alone notices that its client has gone.
    endless = "pg_sleep(600)" if kind == "postgres" else "BENCHMARK(1e12, MD5('x'))"

    @app.job(over=Range(0, 3), timeout=2, retry=Retry(attempts=1), batch_size=1)
    def accrue(batch, ctx):
        ctx.db.execute(holdings.update().values(touched=holdings.c.touched + 1))
        if batch[0] == 0:
            ctx.db.execute(sa.text(f"SELECT {endless}"))

    assert app.run("accrue", threads=1).items_failed == 1
    assert bank.touches(app.engine()) == {2: 1}


@on_sqlite
def test_a_cancel_rolls_back_a_batch_in_another_database(database_url, new_database, make_app):
    app = make_app(database_url, databases={"ledger": new_database("postgres")})
    bank.fill(app.engine("ledger"), 0)

    @app.job(writes_to="ledger")
    def pay(ctx):
        bank.note(ctx, "paid")
        app.get_run(ctx.run_id).cancel()

    assert app.run("pay").state == "cancelled"
    assert bank.noted(app.engine("ledger")) == []


def test_a_savepoint_can_be_rolled_back(app):
    bank.fill(app.engine(), 1)

    @app.job
    def careful(ctx):
        bank.note(ctx, "kept")
        with suppress(sa.exc.IntegrityError), ctx.db.begin_nested():
            bank.note(ctx, "dropped")
            ctx.db.execute(holdings.insert(), {"id": 1})

    assert app.run("careful").state == "succeeded"
    assert bank.noted(app.engine()) == ["kept"]


@pytest.mark.parametrize("kind, swallows", [("postgres", False), ("mariadb", True)])
def test_deadlocks_cost_no_attempt(app, swallows):
    bank.fill(app.engine(), 2)
    both_hold_one = threading.Barrier(2, timeout=30)
    calls = []

    @app.job(over=Range(0, 16), retry=Retry(attempts=1), batch_size=1)
    def transfer(batch, ctx):
        (n,) = batch
        calls.append(n)
        if n >= 2:
            wait_until(lambda: len([call for call in calls if call < 2]) > 2)
        for place, account in enumerate([1, 2] if n != 1 else [2, 1]):
            add = holdings.update().filter_by(id=account).values(touched=holdings.c.touched + 1)
            with suppress(*[sa.exc.OperationalError] * swallows):
                ctx.db.execute(add)
            if n < 2 and place == 0 and calls.count(n) == 1:
                both_hold_one.wait()

    assert app.run("transfer", threads=16).state == "succeeded"
    assert bank.touches(app.engine()) == {16: 2}


@pytest.mark.parametrize(
    "text", ["a\0b", "a\ud800b", "a" + "x" * 1_000_000 + "b"], ids=["nul", "surrogate", "megabyte"]
)
def test_any_error_text_is_stored_readably(app, text):
    calls = []

    @app.job(retry=Retry(attempts=2, backoff=0))
    def shout(ctx):
        calls.append(1)
        raise ValueError(text)

    run = app.run("shout")
    assert (run.state, len(calls)) == ("failed", 2)
    assert run.error.startswith("ValueError: a") and run.error.endswith("b")
    assert len(failed_shards(app, run)[0].error) <= limits.ERROR_CHARACTERS


def test_a_handler_that_hangs_loses_its_claim_and_its_locks_but_not_the_thread(app):
    bank.fill(app.engine(), 20)
    thaw, late = threading.Event(), []

    @app.job(over=Rows(holdings), timeout=2, retry=Retry(attempts=2, backoff=0), batch_size=1)
    def hang(batch, ctx):
        bank.touch(batch, ctx)
        if batch[0].id == 5:
            thaw.wait()
            with pytest.raises(Exception, match="batch is over"):
                bank.touch(batch, ctx)
            late.append(ctx.stopping)

    run = app.run("hang", threads=1)
    thaw.set()
    assert (run.items_done, run.items_failed) == (19, 1)
    assert "thaw.wait()" in failed_shards(app, run)[0].error
    wait_until(lambda: late == [True, True])
    assert bank.touches(app.engine()) == {1: 19, 0: 1}


def test_an_outage_holds_the_run_back_and_sets_no_row_aside(app, start_fleet):
    bank.fill(app.engine(), 2_000)
    is_down, alerts, calls = True, [], []
    app.on_alert(alerts.append)

    @app.job(over=Rows(holdings), retry=QUICK)
    def accrue(batch, ctx):
        calls.append(1)
        if is_down:
            raise ConnectionError("the rates service is down")
        bank.touch(batch, ctx)

    start_fleet(app)
    run = app.trigger("accrue")
    wait_until(lambda: alerts)
    held_at = len(calls)
    wait_until(lambda: len(calls) >= held_at + 3)
    assert (run.refresh().state, run.items_failed) == ("running", 0)
    is_down = False
    assert run.wait(60).state == "succeeded"
    assert bank.touches(app.engine()) == {1: 2_000}
    assert [alert.kind for alert in alerts] == ["held"]
    assert "the rates service is down" in alerts[0].message


@on_sqlite
def test_an_outage_that_lasts_fails_the_run_and_retry_does_the_rest(app):
    is_down = True

    @app.job(over=Range(0, 100_000), retry=Retry(backoff=0, hold_for=0.5))
    def call(batch, ctx):
        assert not is_down
        ctx.add("sum", sum(batch))

    run = app.run("call")
    assert run.state == "failed"
    assert "Nearly every row failed for 0.5 s" in run.error
    is_down = False
    assert run.retry().counters == {"sum": sum(range(100_000))}


@on_sqlite
def test_a_cluster_of_bad_rows_does_not_stop_the_rows_past_it(app):
    @app.job(over=Range(0, 5_000), retry=Retry(attempts=2, backoff=0), concurrency=1)
    def call(batch, ctx):
        for n in batch:
            assert not 100 <= n < 160

    run = app.run("call")
    assert (run.state, run.items_done, run.items_failed) == ("failed", 4_940, 60)


@on_sqlite
@pytest.mark.parametrize("bad", [range(500, 600), range(970, 1_000)])
def test_a_bad_account_that_is_left_to_the_last_is_not_taken_for_an_outage(app, bad):
    @app.job(over=Range(0, 1_000), retry=Retry(backoff=0, hold_for=20))
    def call(batch, ctx):
        for n in batch:
            assert n not in bad

    run = app.run("call")
    assert (run.items_done, run.items_failed) == (1_000 - len(bad), len(bad))


@on_sqlite
def test_a_network_that_goes_near_the_end_is_waited_for(app):
    alerts = []
    app.on_alert(alerts.append)

    @app.job(over=Range(0, 1_000), retry=QUICK, concurrency=1)
    def call(batch, ctx):
        for n in batch:
            if n >= 900 and not alerts:
                raise RuntimeError("the client gave up") from ConnectionRefusedError()

    assert app.run("call").state == "succeeded"
    assert [alert.kind for alert in alerts] == ["held"]


@on_sqlite
def test_rows_in_doubt_wait_for_the_rest_and_get_one_more_try(app, monkeypatch):
    monkeypatch.setattr("fanfold_workers.failure._IN_PLACE_SECONDS", 60)
    calls = []

    @app.job(over=Range(0, 40), retry=Retry(attempts=2, backoff=0), concurrency=1, batch_size=1)
    def call(batch, ctx):
        [n] = batch
        calls.append(n)
        if 32 <= n < 39:
            time.sleep(0.3 if n > 35 else 0)  # so that a retry by the clock would come round
            raise ValueError

    assert app.run("call", threads=1).items_failed == 7
    assert calls[-7:] == list(range(32, 39))
    assert [calls.count(n) for n in range(32, 39)] == [3] * 7


@on_sqlite
def test_idempotency_keys_outlast_retries_and_differ_between_rows_and_runs(app):
    keys = []

    @app.job(over=Items(["a", "b"]).then(lambda _: Range(0, 2)), retry=QUICK, concurrency=1)
    def send(batch, ctx):
        for n in batch:
            keys.append(((ctx.run_id, *ctx.parents, n), ctx.idempotency_key(n)))
        assert len(keys) > 2

    app.run("send"), app.run("send")
    assert len(keys) > 8
    assert len(set(keys)) == len({key for _, key in keys}) == 8


@on_sqlite
def test_a_hung_handler_times_out_while_its_split_waits_for_the_write_lock(app):
    bank.fill(app.engine(), 0)
    thaw = threading.Event()

    @app.job(over=Range(0, 400), timeout=0.5, retry=Retry(attempts=1))
    def hang(batch, ctx):
        for n in batch:
            if n == 0:
                wait_until(
                    lambda: any(s.done for s in bank.shards_of(app, app.get_run(ctx.run_id)))
                )
                bank.note(ctx, "lost")
                thaw.wait()

    run = app.run("hang", threads=8)
    thaw.set()
    assert (run.items_done, run.items_failed, bank.noted(app.engine())) == (399, 1, [])


def test_a_row_that_cannot_be_read_is_set_aside_alone(app):
    bank.fill(app.engine(), 500)

    class Picky(sa.TypeDecorator):
        impl = sa.Integer
        cache_ok = True

        def process_result_value(self, value, dialect):
            return 1 // (1 - value)

    with app.engine().begin() as connection:
        connection.execute(holdings.update().filter_by(id=300).values(touched=1))
    source = Rows(sa.select(holdings.c.id, sa.type_coerce(holdings.c.touched, Picky)))
    app.job(name="read", over=source, retry=Retry(attempts=1))(lambda batch, ctx: list(batch))
    run = app.run("read")
    assert (run.items_done, run.items_failed) == (499, 1)
    assert [shard.label for shard in failed_shards(app, run)] == ["id=300"]


@on_sqlite
def test_a_short_outage_late_in_a_big_run_sets_no_row_aside(app):
    failures = []

    @app.job(over=Range(0, 100_000), retry=QUICK, concurrency=1)
    def call(batch, ctx):
        if batch[-1] >= 60_000 and len(failures) < 100:
            failures.append(1)
            raise ConnectionError

    assert app.run("call").state == "succeeded"


@on_sqlite
def test_a_retry_of_rows_that_are_still_bad_is_not_taken_for_an_outage(app):
    @app.job(over=Range(0, 600), retry=Retry(attempts=2, backoff=0), concurrency=1)
    def call(batch, ctx):
        for n in batch:
            assert n % 20

    run = app.run("call").retry()
    assert (run.state, run.items_failed) == ("failed", 30)


@pytest.mark.parametrize("kind", ["sqlite"])
def test_a_logged_traceback_has_no_values_of_rows_and_can_be_encoded(app, caplog):
    values = {"card": "4111-1111"}

    @app.job(retry=Retry(attempts=1))
    def charge(ctx):
        try:
            ctx.db.execute(sa.text("INSERT INTO nowhere VALUES (:card)"), values)
        except sa.exc.DBAPIError as error:
            raise ValueError(chr(0xD800)) from error

    assert app.run("charge").state == "failed"
    assert b"INSERT INTO nowhere" in caplog.text.encode()
    assert values["card"] not in caplog.text
