"""What a reconciliation found: a page, and its part of the API."""

from itertools import islice

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse

from fanfold.app import App
from fanfold.reconcile import differences
from fanfold.status.common import PAGE
from fanfold.web.actions import TheApp
from fanfold.web.api import Limit, new_router
from fanfold.web.rendering import page
from fanfold_shared.model.errors import UsageError

api = new_router()
pages = APIRouter(include_in_schema=False)


def _summary(app: App, run_id: int) -> differences.Summary:
    if summary := differences.summary(app.store, app.get_run(run_id).id):
        return summary
    raise UsageError(f"Run {run_id} has not compared anything.")


@api.get("/runs/{run_id}/reconciliation")
def get_reconciliation(app: TheApp, run_id: int) -> differences.Summary:
    return _summary(app, run_id)


@api.get("/runs/{run_id}/differences")
def list_differences(
    app: TheApp,
    run_id: int,
    kind: differences.Kind | None = None,
    after: int | None = None,
    limit: Limit = PAGE,
) -> differences.Page:
    # Raises for a wrong id, which would otherwise look like "no differences".
    _summary(app, run_id)
    return differences.page(app.store, run_id, kind, after, limit)


@api.get("/runs/{run_id}/differences.csv", response_class=StreamingResponse)
def export_differences(app: TheApp, run_id: int) -> Response:
    lines = differences.csv_lines(app.store, app.get_run(run_id).id)
    # Starlette fetches each piece on a worker thread, which is slow, so a piece has many lines.
    pieces = iter(lambda: "".join(islice(lines, differences.PAGE_LIMIT)), "")
    name = f'attachment; filename="run-{run_id}-differences.csv"'
    return StreamingResponse(pieces, media_type="text/csv", headers={"content-disposition": name})


@pages.get("/runs/{run_id}/differences")
def differences_page(
    request: Request, app: TheApp, run_id: int, kind: str = "", after: int | None = None
) -> Response:
    return page(
        request,
        "differences.html",
        run=app.get_run(run_id),
        summary=_summary(app, run_id),
        found=differences.page(app.store, run_id, kind or None, after, PAGE),
        kind=kind,
    )
