"""The application's own tools: its logs, traces, type checker and chat services."""

import json
import logging
import subprocess
import sys
from contextvars import ContextVar

import pytest
import requests
import sqlalchemy as sa
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from sqlalchemy import orm

from fanfold import Permanent, Range, Retry, Rows, UsageError
from tests.application.test_sqlalchemy import Account, balances, fill
from tests.processes import ROOT

NEWS = "postgresql://me:hunter2@host is @everyone's <!channel>"


@pytest.fixture
def kind():
    return "sqlite"


def failing_at_two(batch, ctx):
    for number in batch:
        logging.getLogger("shop").warning(
            "Doing %d", number, extra={"run": "mine"} if number else {}
        )
        if number == 2:
            raise Permanent(NEWS)


def test_records_carry_the_job_and_a_failure_its_exception(app, caplog):
    run = app.run(app.job(name="pay", over=Range(0, 3))(failing_at_two), threads=1)
    logging.getLogger("shop").warning("Outside")
    first, second, *_, outside = (each for each in caplog.records if each.name == "shop")
    assert (first.job, first.run, type(first.shard)) == ("pay", run.id, int)
    assert (second.job, second.run, hasattr(outside, "job")) == ("pay", "mine", False)
    [failure] = [each for each in caplog.records if each.exc_info]
    assert (failure.levelname, failure.exc_info[0], failure.job) == ("ERROR", Permanent, "pay")
    assert "hunter2" not in caplog.text


def test_batches_are_spans_that_link_to_their_trigger(app, monkeypatch):
    provider, spans = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(spans))
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", provider)
    tracer = provider.get_tracer("shop")

    @app.job(over=Range(0, 3))
    def pay(batch, ctx):
        with tracer.start_as_current_span("inner"):
            failing_at_two(batch, ctx)

    with tracer.start_as_current_span("request") as request:
        run = app.trigger(pay)
    app.finish_here(run.id, threads=1)
    batches = [each for each in spans.get_finished_spans() if each.name == "process pay"]
    assert {each.links[0].context.span_id for each in batches} == {request.context.span_id}
    assert sum(each.attributes["fanfold.rows"] for each in batches) == 2
    assert {each.attributes["fanfold.run"] for each in batches} == {run.id}
    inner = {each.parent.span_id for each in spans.get_finished_spans() if each.name == "inner"}
    assert inner and inner <= {each.context.span_id for each in batches}
    failed = [each.to_json() for each in batches if not each.status.is_ok]
    assert failed and all("Permanent" in each and "hunter2" not in each for each in failed)


def test_around_batch_wraps_handlers_hooks_and_their_flush(make_app, database_url):
    factory, tenant, seen = orm.sessionmaker(), ContextVar("tenant", default=None), []
    sa.event.listen(factory, "before_flush", lambda *_: seen.append(("flush", tenant.get())))
    app = make_app(database_url, session_factory=factory)
    fill(app.engine())

    @app.around_batch
    def as_tenant(ctx):
        token = tenant.set(ctx.job)
        try:
            yield
        except ZeroDivisionError:
            seen.append(("swallowed", None))
        finally:
            tenant.reset(token)

    @app.job(over=Rows(Account), retry=Retry(attempts=1))
    def pay(batch, ctx):
        for account in batch:
            account.cents += 1
            ctx.session.flush() if 1 / (account.id - 2) < 0 else None

    pay.on_failure(lambda ctx: seen.append(("hook", tenant.get())))
    assert (app.run(pay, threads=1).items_failed, balances(app.engine())) == (1, [1, 0, 1])
    assert set(seen) == {("flush", "pay"), ("swallowed", None), ("hook", "pay")}
    with pytest.raises(UsageError, match="generator"):
        app.around_batch(lambda ctx: None)


TYPED = """
from typing import Any, assert_type
from pydantic import BaseModel
from sqlalchemy.ext.asyncio import AsyncSession
from fanfold import App, Batch, Context, Rows, Run

class Order:
    cents: int

class Params(BaseModel):
    rate: float

app = App()

@app.job(over=Rows(Order), params=Params)
def pay(batch: Batch[Order], ctx: Context[Params]) -> None:
    assert_type([order.cents for order in batch], list[int])
    assert_type((batch[0], batch[:1], next(batch.groups())), tuple[Order, list[Order], list[Order]])
    assert_type((ctx.params.rate, ctx.job), tuple[float, str])
    batch[0].pence  # type: ignore[attr-defined]

def untyped(batch: Batch, ctx: Context) -> None:
    assert_type((batch[0], ctx.params), tuple[Any, Any])

async def request(session: AsyncSession) -> None:
    assert_type((app.trigger(pay), await app.trigger(pay, db=session)), tuple[Run, Run])
"""


def test_mypy_knows_the_rows_and_the_params(tmp_path):
    (tmp_path / "typed.py").write_text(TYPED)
    # In the project's folder, to reuse the cache that `make lint` leaves.
    command = [sys.executable, "-m", "mypy", tmp_path / "typed.py"]
    checked = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_each_chat_service_gets_an_alert_in_its_own_shape(
    make_app, database_url, monkeypatch, caplog
):
    posted = {}

    def answer(adapter, request, **options):
        posted[request.url.split("/")[2]] = json.loads(request.body)
        response = requests.Response()
        response.status_code, response._content = 200, b"ok" if "slack" in request.url else b"{}"
        return response

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", answer)
    token = "s3cret" * 11
    urls = f"slack://TA/BB/{token} discord://12/{token} feishu://{token} dingtalk://{token}"
    monkeypatch.setenv("FANFOLD_ALERT_URLS", f"{urls} workflows://teams.test/flow/{token}")
    caplog.set_level(logging.DEBUG)
    app = make_app(database_url)
    app.run(app.job(name="pay", over=Range(2, 3))(failing_at_two))
    texts = [
        posted["hooks.slack.com"]["attachments"][0]["text"],
        posted["discord.com"]["content"],
        posted["open.feishu.cn"]["content"]["text"],
        posted["oapi.dingtalk.com"]["text"]["content"],
        json.dumps(posted["teams.test"]["attachments"][0]["content"]),
    ]
    for text in texts:
        assert "Run 1 failed" in text
        assert not any(each in text for each in ("hunter2", "@everyone", "<!channel"))
    assert token not in caplog.text


@pytest.mark.parametrize(
    ("setting", "url", "words"),
    [
        ("WEBHOOK", "https://open.feishu.cn/open-apis/bot/v2/hook/s3cret", "URLS=feishu://"),
        ("URLS", "nosuch://s3cret", "cannot read URL 1"),
    ],
)
def test_a_receiver_that_no_alert_could_reach_is_refused(
    make_app, database_url, monkeypatch, setting, url, words
):
    monkeypatch.setenv(f"FANFOLD_ALERT_{setting}", url)
    app = make_app(database_url)
    with pytest.raises(UsageError, match=words) as refusal:
        app.run(app.job(name="job")(lambda ctx: None))
    assert "s3cret" not in str(refusal.value)
