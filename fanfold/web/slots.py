"""A scheduled job's days: the layout of its calendar, and the page that backfills a span."""

import hashlib
from calendar import Calendar as Weeks
from datetime import date, datetime, timedelta
from itertools import groupby
from typing import Annotated, NamedTuple
from urllib.parse import quote, urlencode

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse

from fanfold import status
from fanfold.app import App
from fanfold.status.models import Calendar, Slot, SlotState
from fanfold.status.slot_views import MOST_SLOTS
from fanfold.web.actions import TheApp
from fanfold.web.forms import Form
from fanfold.web.rendering import page, prefix_of, templates
from fanfold_shared.model.errors import UsageError
from fanfold_shared.schedules.zones import find_zone
from fanfold_shared.store.scheduling import backfill, triggers

router = APIRouter(include_in_schema=False)

# For each span of a calendar's page: the formats of its title, of a row's, and of a slot.
_FORMATS = {
    "decade": ("The %Ys", "%Y", "%d %b"),
    "year": ("%Y", "%B", "%a %d"),
    "month": ("%B %Y", "%Y-%m-%d", "%H:%M"),
    "week": ("Week of %d %B %Y", "%a %d", "%H:%M"),
    "day": ("%A %d %B %Y", "%Z", "%H:%M"),
    "hour": ("%a %d %B %Y, %H:00", "%Z", "%H:%M:%S"),
    "minute": ("%a %d %B %Y, %H:%M", "%Z", "%H:%M:%S"),
    "second": ("%a %d %B %Y, %H:%M:%S", "%Z", ".%f"),
}


class Layout(NamedTuple):
    title: str
    rows: dict[str, list[tuple[str, Slot]]]  # each slot with its label
    weeks: list[list[date | None]]  # of a month, whose rows are its days
    today: date


def laid_out(calendar: Calendar) -> Layout:
    zone, (title, row, label) = find_zone(calendar.zone), _FORMATS[calendar.unit]
    start = calendar.start.astimezone(zone)
    local = [(slot.at.astimezone(zone), slot) for slot in calendar.slots]
    rows = {
        name: [(at.strftime(label), slot) for at, slot in slots]
        for name, slots in groupby(local, lambda each: each[0].strftime(row))
    }
    weeks = Weeks().monthdayscalendar(start.year, start.month) if calendar.unit == "month" else []
    days = [[start.date() + timedelta(day - 1) if day else None for day in week] for week in weeks]
    return Layout(start.strftime(title), rows, days, datetime.now(zone).date())


def slot_state(state: SlotState) -> str:
    return "not run" if state == "unrun" else state


templates.filters.update(laid_out=laid_out, slot_state=slot_state)


@router.get("/jobs/{name}/backfill")
def preview(
    request: Request,
    app: TheApp,
    name: str,
    first: Annotated[str, Query(alias="from")] = "",
    last: Annotated[str, Query(alias="to")] = "",
) -> Response:
    job, steps, refusal = status.job(app.store, name), None, None
    try:
        steps = _plan(app, name, first, last) if first else None
    except UsageError as error:
        refusal = str(error)
    return page(
        request,
        "backfill.html",
        400 if refusal else 200,
        job=job,
        first=first,
        last=last,
        steps=steps,
        digest=_digest(steps or []),
        refusal=refusal,
    )


@router.post("/jobs/{name}/backfill")
def run_previewed(request: Request, app: TheApp, name: str, form: Form) -> Response:
    steps = _plan(app, name, form.get("from", ""), form.get("to", ""))
    to_do = [step for step in steps if step.action != "leave"]
    if to_do and _digest(steps) != form.get("digest"):
        raise UsageError("These slots have changed since the preview, so nothing was started.")
    code = app.deployment.jobs
    params = code[name].dump_params(None) if name in code else "{}"
    request_for_each = triggers.Request(params=params, code=code)
    backfill.carry_out(app.store, app.job_row(name), to_do, request_for_each)
    shown = urlencode({"at": steps[0].slot.isoformat() if steps else ""})
    return RedirectResponse(f"{prefix_of(request)}/jobs/{quote(name)}?{shown}", 303)


def _plan(app: App, name: str, first: str, last: str) -> list[backfill.PlannedSlot]:
    job, code = app.job_row(name), app.deployment.jobs
    first, last = first.strip(), last.strip()
    return backfill.plan(app.store, job, first, last or first, code=code, most=MOST_SLOTS)


def _digest(steps: list[backfill.PlannedSlot]) -> str:
    """Of what would be done, so that no more is done than the preview showed."""
    to_do = [(it.slot.isoformat(), it.action, it.run_id) for it in steps if it.action != "leave"]
    return hashlib.sha256(repr(to_do).encode()).hexdigest()
