"""Dry runs from the API and from a job's page. They are done in the dashboard's own process."""

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from fanfold.app import App
from fanfold.rehearsal.report import Rehearsal
from fanfold.rehearsal.sampling import Stopped
from fanfold.web import actions, api
from fanfold.web.actions import TheApp
from fanfold.web.forms import Form
from fanfold.web.pages import asked_by, refuse_form
from fanfold.web.rendering import page
from fanfold_shared.model import actors
from fanfold_shared.model.errors import UsageError

router = APIRouter(
    prefix="/api", dependencies=api.router.dependencies, responses=api.router.responses
)
pages = APIRouter(include_in_schema=False)

LONGEST_SECONDS = 45  # proxies commonly wait 60 s for a reply
_REPORTS_KEPT = 20
log = logging.getLogger("fanfold.web")
_one_at_a_time = threading.Lock()
_reports: dict[str, Rehearsal | None] = {}  # by request. None while it is under way.


class DryRun(BaseModel):
    model_config = ConfigDict(extra="forbid")

    params: dict[str, Any] = Field(
        default={}, description="Checked against the job's params model."
    )
    slot: AwareDatetime | None = Field(default=None, description="Sets `ctx.scheduled_for`.")
    limit: actions.Count | None = Field(default=None, description="The rows in the sample.")


def _rehearse(app: App, job: str, params: Any, slot: Any, limit: int | None) -> Rehearsal:
    if job not in app.deployment.jobs:
        app.job_row(job)  # which names the job that was meant, if there is no such job at all
        raise UsageError(
            f"A dry run needs the code of job {job!r}, which this dashboard lacks. Start it with "
            f"--app, or use `fanfold run {job} --dry-run`."
        )
    by = actors.current()
    # A repeat, as after a double click or a lost reply, waits for the first and makes no calls.
    if not _one_at_a_time.acquire(timeout=LONGEST_SECONDS if by.request in _reports else 0):
        raise HTTPException(409, "Another dry run is under way. Try again in a few seconds.")
    try:
        if by.request and (report := _reports.get(by.request)):
            return report
        if len(_reports) >= _REPORTS_KEPT:
            del _reports[next(iter(_reports))]
        key = by.request or ""
        _reports[key] = None
        log.info("%s starts a dry run of %s from %s", by.name, job, by.via)
        watch = _watch_for(job)
        _reports[key] = report = app.run(
            job, params, slot=slot, limit=limit, dry_run=True, watch=watch
        )
        return report
    finally:
        _one_at_a_time.release()


def _watch_for(job: str) -> Callable[[int], None]:
    ends_at = time.monotonic() + LONGEST_SECONDS

    def watch(_: int) -> None:
        if time.monotonic() > ends_at:
            raise Stopped(
                f"It was stopped after {LONGEST_SECONDS} s. `fanfold run {job} --dry-run` has no "
                "such limit."
            )

    return watch


@router.post("/jobs/{name}/dry-run")
def dry_run(
    app: TheApp, name: str, params: api.ParamsAsWritten, body: DryRun | None = None
) -> Rehearsal:
    """Do a sample and roll it back. Calls outside the database are real."""
    asked = body or DryRun()
    return _rehearse(app, name, params, asked.slot, asked.limit)


@pages.post("/jobs/{name}/dry-run")
def dry_run_page(request: Request, app: TheApp, name: str, form: Form) -> Response:
    try:
        asked = asked_by(form, app, name)
        report = _rehearse(app, name, asked.params, asked.slot, asked.limit)
    except UsageError as error:
        return refuse_form(request, app, name, form, error)
    return page(request, "rehearsal.html", report=report)
