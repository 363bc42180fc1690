"""Draws the status views on a terminal.

Every value goes through `_text`, so that users' text is never read as markup or escape codes.
"""

from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from rich.console import RenderableType, group
from rich.table import Table
from rich.text import Text

from fanfold.cli.console import plain
from fanfold.status.models import (
    Activity,
    Calls,
    Event,
    JobSummary,
    Overview,
    Reason,
    RunDetail,
    RunSummary,
    Worker,
    format_duration,
)
from fanfold_shared.schedules.zones import find_zone

if TYPE_CHECKING:
    from fanfold.status.doctor import Examination
    from fanfold.status.plan_preview import Plan

Lines = Iterator[RenderableType]
_STYLES = {
    **dict.fromkeys(("succeeded", "ok"), "green"),
    **dict.fromkeys(("failed", "fault", "silent"), "bold red"),
    **dict.fromkeys(("paused", "waiting", "warning"), "yellow"),
    "running": "cyan",
}
_SHARD_STATES = ("ready", "queued", "running", "done", "failed", "cancelled")
_BAR = 30


def _text(value: object, style: str = "") -> Text:
    if isinstance(value, Text):
        return value
    if isinstance(value, datetime):
        value = f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}"
    elif isinstance(value, int):
        value = f"{value:,}"
    return Text("-" if value is None else plain(value), style=style)


def _state(state: str, verdict: str | None = None) -> Text:
    if verdict:
        return _text(f"{state}, {verdict}", "yellow" if verdict == "different" else "green")
    return _text(state, _STYLES.get(state, ""))


def _time(seconds: float | None) -> str | None:
    return None if seconds is None else format_duration(seconds)


def _slot(view: RunDetail) -> str:
    return f"{view.scheduled_for.astimezone(find_zone(view.zone)):%Y-%m-%d %H:%M:%S} {view.zone}"


def _rate(rate: float | None) -> str | None:
    return None if rate is None else f"{rate:,.{0 if rate >= 100 else 2}f}/s"


def _calls(calls: Calls) -> str:
    latency = "" if calls.latency is None else f" in {calls.latency * 1000:,.0f} ms each"
    return (
        f"{calls.in_flight:,} in flight, {calls.answers:,} answered{latency}, "
        f"{calls.refusals:,} refused, {calls.retries:,} retried"
    )


def _percent(run: RunSummary) -> str | None:
    if run.is_planning:
        return "planning"
    return None if run.progress is None else f"{int(run.progress * 100)}%"


def _table(title: str | None, headers: str, rows: Iterable[Sequence[object]]) -> Lines:
    """A table, or nothing if there are no rows. In "job|>done", the > aligns a column right."""
    table = Table(box=None, pad_edge=False, header_style="dim")
    for header in headers.split("|"):
        justify = header.startswith(">")
        table.add_column(
            header.lstrip(">"), justify="right" if justify else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*map(_text, row))
    if table.rows:
        if title:
            yield Text(f"\n{title}", style="bold")
        yield table


def _indented(text: str | None) -> Lines:
    for line in (text or "").rstrip().split("\n") if text else ():
        yield _text(f"    {line}", "dim")


def _reasons(reasons: Iterable[Reason], prefix: str = "") -> Lines:
    for reason in reasons:
        yield Text()
        yield _text(prefix + reason.message, "bold red" if reason.is_fault else "yellow")
        yield _text(f"  {reason.cure}")
        yield from _indented(None if prefix else reason.stack)


def _shards(title: str, shards: Iterable[Activity]) -> Lines:
    return _table(
        title,
        ">run|>shard|process|>thread|>rows|at|>last checkpoint",
        (
            (
                *(str(each.run_id), str(each.shard_id), each.node, each.slot),
                "planning" if each.kind == "plan" else f"{each.items_done:,}/{each.size:,}",
                each.key or f"{each.after or 'start'} .. {each.upto or 'end'}",
                f"{format_duration(each.checkpoint_age)} ago",
            )
            for each in shards
        ),
    )


def _events(title: str, events: Iterable[Event]) -> Lines:
    return _table(title, "when (UTC)|what", ((event.at, str(event)) for event in events))


@group()
def overview(view: Overview) -> Lines:
    counts = ", ".join(f"{count:,} {state}" for state, count in view.run_counts.items())
    yield _text(f"{view.namespace}: {counts}", "bold")
    yield _text(
        f"Leader: {view.leader or 'none'}. Processes: {view.processes}. "
        f"Planner threads: {view.planner_slots}."
    )
    yield from _reasons(view.problems)
    queues = ((q.name, q.workers, q.slots, q.busy, q.queued) for q in view.queues)
    yield from _table("Queues", "queue|>workers|>threads|>busy|>queued", queues)
    yield from _table(
        "Active runs",
        ">run|job|state|>progress|>done|>failed|>rate|>time left",
        (
            (
                *(str(run.id), run.job, _state(run.state), _percent(run)),
                *(run.items_done, run.items_failed, _rate(run.rate), _time(run.seconds_left)),
            )
            for run in view.active
        ),
    )
    said = list(view.problems)
    for active in view.active:
        new = [reason for reason in active.why if reason not in said]
        said += new
        yield from _reasons(new, f"Run {active.id}: ")
    yield from _table(
        "Recent runs",
        ">run|job|state|>done|>failed|>took|ended (UTC)",
        (
            (
                *(
                    str(run.id),
                    run.job,
                    _state(run.state, run.verdict),
                    run.items_done,
                    run.items_failed,
                ),
                *(_time(run.seconds), run.ended_at),
            )
            for run in view.recent
        ),
    )
    alerts = ((each.created_at, each.kind, each.job, each.message) for each in view.alerts)
    yield from _table("Alerts", "when (UTC)|kind|job|message", alerts)
    yield from _events("Lost processes", view.losses)
    if not view.active and not view.recent:
        yield Text("\nNo runs yet. Start one with `fanfold trigger JOB` or `fanfold run JOB`.")


@group()
def run(view: RunDetail) -> Lines:
    yield Text.assemble(
        _text(f"Run {view.id} of {view.job}: ", "bold"), _state(view.state, view.verdict)
    )
    if view.progress is not None:
        filled = int(view.progress * _BAR)
        yield Text.assemble(
            ("━" * filled, "cyan"), ("─" * (_BAR - filled), "dim"), f" {_percent(view)}"
        )
    left = f"{'at least' if view.is_planning else 'about'} {view.items_left:,}"
    limits = {"concurrency": view.concurrency, "rate": view.rate_limit, "limit": view.row_limit}
    facts = {
        "Rows": f"{view.items_done:,} done, {view.items_failed:,} failed"
        + (f", {left} left" if view.items_left else ""),
        "Rate": _rate(view.rate),
        "Calls": view.calls and _calls(view.calls),
        "Time left": _time(view.seconds_left),
        "Took" if view.ended_at else "Elapsed": _time(view.seconds),
        "Scheduled": f"{_slot(view)} ({view.origin}), on queue {view.queue}",
        "Key": view.key,
        "Params": ", ".join(f"{name}={value!r}" for name, value in view.params.items())[:1_000],
        "Limits": ", ".join(f"{name}={value}" for name, value in limits.items() if value),
        "Counters": ", ".join(f"{name}={value}" for name, value in view.counters.items()),
        "Reason": view.reason if view.ended_at else None,
        "Error": view.error,
        "History": "Retention has deleted its shards." if view.is_pruned else None,
    }
    yield from (_text(f"{name:<10} {fact}") for name, fact in facts.items() if fact)
    yield from _reasons(view.why)
    yield from _events("Story", view.events)
    yield from _table(
        "Shards by level",
        "|>".join((">level", *_SHARD_STATES, "rows done")),
        (
            (level.depth, *(level.states.get(state) for state in _SHARD_STATES), level.items_done)
            for level in view.levels
        ),
    )
    yield from _shards("Slowest shards", view.slowest)
    failed = ((row.key or row.kind, row.attempts, row.error) for row in view.failed_rows)
    yield from _table("First failed rows", "key|>attempts|error", failed)
    if view.failed_rows:
        yield from _indented(view.failed_rows[0].traceback)
    if view.state in ("failed", "cancelled") and not view.is_pruned:
        yield Text(f"\n`fanfold retry {view.id}` does only what is left.")


@group()
def jobs(view: list[JobSummary]) -> Lines:
    if not view:
        yield Text("No jobs. Define one with @app.job, and name the app with --app.")
    yield from _table(
        None,
        "job|schedule|next (UTC)|last run|>took|last success (UTC)|queue",
        (
            (
                job.name,
                f"{job.schedule or 'manual'}{' (override)' if job.is_overridden else ''}",
                _text(f"paused {job.why_paused}", "yellow")
                if job.is_paused
                else job.problem or job.next_at,
                _state(job.history[0].state, job.history[0].verdict) if job.history else None,
                _time(job.history[0].seconds) if job.history else None,
                *(job.last_success_at, job.queue),
            )
            for job in view
        ),
    )


@group()
def workers(view: list[Worker]) -> Lines:
    if not view:
        yield Text("No process is running. Start `fanfold serve`, or each role by itself.")
    yield from _table(
        None,
        "process|roles|queues|>busy|>threads|>last seen|state",
        (
            (
                each.id,
                ", ".join(each.roles) + (" (leader)" if each.is_leader else ""),
                *(", ".join(each.queues) or None, each.busy, each.slots),
                f"{format_duration(each.silence)} ago",
                _state("silent") if each.is_silent else each.problem or _state("ok"),
            )
            for each in view
        ),
    )
    yield from _shards("In hand", (shard for each in view for shard in each.activity))
    for each in view:
        if each.abandoned:
            calls = f"{each.abandoned:,} cancelled or timed-out calls have not returned"
            yield _text(f"On {each.id}, {calls}. The oldest is at:", "yellow")
            yield from _indented(each.abandoned_stack)


@group()
def plan(view: "Plan") -> Lines:
    if view.source is None:
        yield _text(f"{view.job} is a plain job: one call, on one thread.")
        return
    yield _text(f"{view.job} runs over {view.source}", "bold")
    kind = "Parents" if view.inner_sources else "Rows"
    yield _text(f"{kind:<8}{view.rows:,}")
    yield _text(f"Levels  {' > '.join([*view.levels, *['then(...)'] * view.inner_sources])}")
    if view.is_table:
        yield _text(f"Index   {view.index or 'none'}")
    heaviest = ((key.key, key.rows, f"{key.rows / max(view.rows, 1):.1%}") for key in view.heaviest)
    yield from _table("Heaviest keys", "key|>rows|>share", heaviest)
    if view.advice:
        yield Text(
            "\nNo index serves the columns that it should be cut by. This one would:", "yellow"
        )
        yield _text(f"  {view.advice}")


@group()
def examination(view: "Examination") -> Lines:
    for check in view.checks:
        outcome = _text(f"{check.outcome:<8}", _STYLES[check.outcome])
        yield Text.assemble(outcome, _text(f"{check.name}: ", "bold"), _text(check.message))
        if check.cure:
            yield _text(f"{'':<8}{check.cure}")
