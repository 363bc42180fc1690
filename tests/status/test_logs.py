import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from fanfold import Permanent, Range, Retry
from fanfold.status.logs import lines
from fanfold_shared.model.hiding import Secrets
from fanfold_shared.store import logs
from tests.status.test_retention import clean
from tests.waiting import wait_until

log = logging.getLogger("shop.billing")
on_sqlite = pytest.mark.parametrize("kind", ["sqlite"])


def kept(app, run):
    return lines(app.store, run.id, 0, 100_000).items


def test_lines_are_kept_with_what_became_of_their_batch_until_retention(app, monkeypatch):
    monkeypatch.setattr(log, "propagate", False)  # pytest-xdist cannot report a lone surrogate

    @app.job(over=Range(0, 60))
    def pay(batch, ctx):
        for n in batch:
            log.info("paying %d", n)
            if n == 40:
                raise Permanent("declined")

    @pay.on_failure
    def tell(ctx):
        log.error("nul \0 and lone \ud800 for Jürgen 💶")

    run = app.run(pay, threads=2)
    *paid, last = found = [each for each in kept(app, run) if each.logger == log.name]
    committed = sorted(int(each.message[7:]) for each in paid if each.batch == "committed")
    assert committed == [n for n in range(60) if n != 40]
    assert {each.batch for each in found if each.message == "paying 40"} == {"rolled_back"}
    assert (last.level, last.message) == ("ERROR", r"nul \x00 and lone \ud800 for Jürgen 💶")
    assert [each.number for each in lines(app.store, run.id, 7, 3).items] == [8, 9, 10]

    app.deployment.settings.retention_days = 1e-9
    clean(app)
    assert logs.count(app.store, run.id) == 0


@on_sqlite
def test_the_application_prints_what_it_did_before(app, monkeypatch):
    printed, silenced = [], logging.getLogger("shop.silenced")
    handler = logging.Handler()
    handler.emit = lambda record: printed.append((record.getMessage(), record.funcName))
    monkeypatch.setattr(logging.getLogger("shop"), "handlers", [handler])
    silenced.setLevel(logging.ERROR)
    changing = [1]

    @app.job
    def work(ctx):
        log.debug("debug")
        log.info("as it was: %s", changing)
        changing.append(2)
        log.info("%d", "no number", extra={"name": "which a record would refuse"})
        logging.LoggerAdapter(log).info("%(n)s adapted", {"n": 1})
        silenced.warning("silenced")
        logging.getLogger("httpx").info("GET /hooks/abc")
        log.warning("warning")

    run = app.run(work)
    assert [each.message for each in kept(app, run)] == [
        "as it was: [1]",
        "%d (which could not be formatted: TypeError)",
        "1 adapted",
        "warning",
    ]
    assert printed == [("warning", "work")]
    assert not log.isEnabledFor(logging.INFO)


@on_sqlite
def test_calls_log_into_their_run(app):
    async def awaited(n, ctx):
        log.info("awaited %d", n)

    functions = {"awaited": awaited, "plain": lambda n, ctx: log.info("plain %d", n)}
    for name, function in functions.items():
        run = app.run(app.job(name=name, over=Range(0, 9).map(function))(lambda batch, ctx: None))
        found = sorted((each.message, each.batch) for each in kept(app, run))
        assert found == [(f"{name} {n}", None) for n in range(9)]


@pytest.mark.parametrize("kind", ["postgres"])
def test_an_open_batch_shows_its_lines_and_they_are_marked_when_it_ends(app, start_fleet):
    go_on = threading.Event()

    @app.job(retry=Retry(attempts=1))
    def slow(ctx):
        log.info("begun")
        go_on.wait(30)
        raise ValueError("no")

    @app.job(retry=Retry(attempts=1), timeout=0.1)
    def hung(ctx):
        log.info("hanging")
        go_on.wait(30)

    start_fleet(app)
    timed_out, run = app.trigger(hung), app.trigger(slow)
    assert [each.batch for each in wait_until(lambda: kept(app, run))] == ["open"]
    assert kept(app, timed_out.wait(30))[0].batch == "rolled_back"
    run.cancel()
    assert kept(app, run)[0].mark == "may have rolled back"
    go_on.set()
    wait_until(lambda: {each.batch for each in kept(app, run)} == {"rolled_back"})
    assert kept(app, run)[1].message.endswith("was rolled back: ValueError: no")


@on_sqlite
def test_the_bound_leaves_room_for_warnings_and_hooks(app):
    app.deployment.settings.log_lines = 50

    @app.job(over=Range(0, 500))
    def chatty(batch, ctx):
        for n in batch:
            log.info("row %d", n)
            if n == 499:
                log.warning("x" * 1_000_000)

    chatty.on_success(lambda ctx: log.info("all done"))
    messages = [each.message for each in kept(app, app.run(chatty))]
    assert sum(each.startswith("row") for each in messages) == 50
    assert sum("bound of 50 lines of information" in each for each in messages) == 1
    assert len(messages) == 53 and 7_000 < max(map(len, messages)) <= 8_000
    assert messages[-1] == "all done"

    app.deployment.settings.log_lines = 0
    assert kept(app, app.run(chatty)) == []


def test_writers_at_once_leave_no_gap_and_keep_to_the_bound(app):
    def add(writer):
        for n in range(10):
            part = logs.Part("committed", [(0, logging.INFO, "a", 1, f"{writer} {n}")] * 2, 1, 1)
            logs.add(app.store, 1, part, lambda level: "information", 60)

    app.store.ensure_tables()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add, range(4)))
    assert [number for number, *_ in logs.read(app.store, 1, 0, 500)] == list(range(1, 62))


@on_sqlite
def test_secrets_never_reach_the_table(app, monkeypatch):
    monkeypatch.setenv("STRIPE_KEY", "sk_live_0123456789")

    @app.job
    def leaky(ctx):
        log.info("calling with %s", "sk_live_0123456789")
        log.info("%s sk_live_0123456789 %s", "x" * 3_970, "x" * 9_000)  # where it is cut
        try:
            ctx.db.exec_driver_sql("SELECT ? FROM nowhere", ("".join(["41", "11-card"]),))
        except Exception:
            log.exception("failed")

    run = app.run(leaky)
    with app.engine().connect() as connection:
        stored = str(connection.exec_driver_sql("SELECT content FROM fanfold_logs").scalars().all())
    assert "sk_l" not in stored and "4111-card" not in stored
    assert "no such table" in kept(app, run)[2].message


@on_sqlite
def test_an_error_is_stored_without_its_secrets(app, monkeypatch):
    monkeypatch.setenv("STRIPE_KEY", key := "sk_live_0123456789")

    class InvalidToken(Permanent):
        pass

    @app.job(over=Range(0, 1))
    def charge(batch, ctx):
        raise InvalidToken(f"401 for https://pay.test/v1?api_key={key[::-1]} with {key}")

    run = app.run(charge)
    assert "InvalidToken: 401 for https://pay.test/v1?api_key=*** with ***" in run.error
    with app.engine().connect() as connection:
        (tables := sa.MetaData()).reflect(connection)
        rows = [row for each in tables.tables.values() for row in connection.execute(each.select())]
    stored = str([tuple(row) for row in rows])  # a Row's own repr cuts long values
    assert "Traceback" in stored and key not in stored and key[::-1] not in stored


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("postgresql://app:hunter2@db/shop", "postgresql://app:***@db/shop"),
        ("GET /v1?key=abc&page=2", "GET /v1?key=***&page=2"),
        ("{'Authorization': 'Bearer a b', 'n': 1}", "{'Authorization': ***, 'n': 1}"),
        ("Authorization: Basic dXNlcg== sent", "Authorization: *** sent"),
        ('{"client_secret": "a\\"b", "n": 1}', '{"client_secret": ***, "n": 1}'),
        ("X-Api-Key=abc, Password = abc", "X-Api-Key=***, Password = ***"),
        ("-----BEGIN RSA PRIVATE KEY-----\nMIIE\n", "-----BEGIN RSA PRIVATE KEY-----***"),
        ("used 120 tokens: key=7, token expired", "used 120 tokens: key=7, token expired"),
        ('"{\\"password\\": \\"a b\\", \\"n\\": 1}"', '"{\\"password\\": ***, \\"n\\": 1}"'),
        ("Cookie: theme=dark; sessionid=abc sent", "Cookie: *** sent"),
        ("[(b'x-api-key', b'abc'), ('n', '1')]", "[(b'x-api-key', ***), ('n', '1')]"),
        ("{'token': ['a', 'b'], 'n': 1}", "{'token': ***, 'n': 1}"),
        ("dump --db-password abc --all", "dump --db-password *** --all"),
        ("<wsse:Password>a b</wsse:Password>", "<wsse:Password>***</wsse:Password>"),
        ("SECRET_KEY_BASE=abc, password => abc", "SECRET_KEY_BASE=***, password => ***"),
        ("it is open-sesame", "it is ***"),
    ],
)
def test_what_counts_as_a_secret(text, shown):
    assert Secrets(["open-sesame"]).hide(text) == shown
