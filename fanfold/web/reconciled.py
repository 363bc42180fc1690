"""What a reconciliation found: its part of the API, and the Differences page."""

import codecs
import operator
import re
from itertools import islice, takewhile
from typing import Annotated
from urllib.parse import urlencode

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import RedirectResponse, StreamingResponse
from markupsafe import Markup, escape
from pydantic import BaseModel, ConfigDict, Field

from fanfold.app import App
from fanfold.reconcile import differences
from fanfold.status.models import PAGE
from fanfold.web import api
from fanfold.web.actions import TheApp
from fanfold.web.forms import Form
from fanfold.web.rendering import page, prefix_of, templates
from fanfold_shared.model.errors import UsageError

router = APIRouter(
    prefix="/api", dependencies=api.router.dependencies, responses=api.router.responses
)
pages = APIRouter(include_in_schema=False)

Search = Annotated[str | None, Query(description="Text in a key or a value, in any case.")]
_SHOWN_CHARACTERS, _LEAD_IN = 300, 40
_SPACE_SIGNS = {
    " ": "\N{OPEN BOX}",
    "\t": "\N{RIGHTWARDS ARROW TO BAR}",
    "\n": "\N{DOWNWARDS ARROW WITH CORNER LEFTWARDS}",
}


class Note(BaseModel):
    model_config = ConfigDict(extra="forbid")

    note: str = Field(description="Why the sides differ here.")


def _summary(app: App, run_id: int) -> differences.Summary:
    if summary := differences.summary(app.store, app.get_run(run_id).id):
        return summary
    raise UsageError(f"Run {run_id} has not compared anything.")


@router.get("/runs/{run_id}/reconciliation")
def get_reconciliation(app: TheApp, run_id: int) -> differences.Summary:
    return _summary(app, run_id)


@router.get("/runs/{run_id}/differences")
def list_differences(
    app: TheApp,
    run_id: int,
    kind: differences.Kind | None = None,
    state: differences.State | None = None,
    search: Search = None,
    after: int | None = None,
    limit: api.Limit = PAGE,
) -> differences.Page:
    """In the order of their keys. Rows that are carried forward come only with that `state`."""
    _summary(app, run_id)  # raises for a wrong id, which would otherwise look like "no differences"
    return differences.page(app.store, run_id, kind, after, limit, state=state, search=search)


@router.get("/runs/{run_id}/differences.csv", response_class=StreamingResponse)
def export_differences(
    app: TheApp,
    run_id: int,
    kind: differences.Kind | None = None,
    state: differences.State | None = None,
    search: Search = None,
) -> Response:
    run_id = app.get_run(run_id).id
    lines = differences.csv_lines(app.store, run_id, kind, state=state, search=search)
    # Starlette fetches each piece on a worker thread, which is slow, so a piece has many lines.
    pieces = iter(lambda: "".join(islice(lines, differences.PAGE_LIMIT)), "")
    name = f'attachment; filename="run-{run_id}-differences.csv"'
    content = codecs.iterencode(pieces, differences.ENCODING)
    return StreamingResponse(content, media_type="text/csv", headers={"content-disposition": name})


@router.post("/runs/{run_id}/differences/{number}/explain")
def explain(app: TheApp, run_id: int, number: int, body: Note) -> differences.Difference:
    """It stays explained in later runs, until its values change."""
    return differences.explain(app.store, app.get_run(run_id).id, number, body.note)


@router.post("/runs/{run_id}/differences/{number}/reopen")
def reopen(app: TheApp, run_id: int, number: int) -> differences.Difference:
    return differences.reopen(app.store, app.get_run(run_id).id, number)


@pages.get("/runs/{run_id}/differences")
def differences_page(
    request: Request,
    app: TheApp,
    run_id: int,
    kind: str = "",
    state: str = "",
    search: str = "",
    after: int | None = None,
    before: int | None = None,
) -> Response:
    summary = _summary(app, run_id)
    found = differences.page(
        app.store,
        run_id,
        kind or None,
        after,
        PAGE,
        state=state or None,
        search=search,
        before=before,
    )
    filters = {"kind": kind, "state": state, "search": search}
    return page(
        request,
        "differences.html",
        run=app.get_run(run_id),
        summary=summary,
        found=found,
        filters={name: value for name, value in filters.items() if value},
        query=urlencode(request.query_params.multi_items()),
    )


@pages.post("/runs/{run_id}/differences/{number}")
def mark(request: Request, app: TheApp, run_id: int, number: int, form: Form) -> Response:
    if "reopen" in form:
        reopen(app, run_id, number)
    else:
        explain(app, run_id, number, Note(note=form.get("note", "")))
    query = urlencode(request.query_params.multi_items())
    back = f"{prefix_of(request)}/runs/{run_id}/differences?{query}#difference-{number}"
    return RedirectResponse(back, 303)


def beside(value: str, other: str | None = None) -> Markup:
    """The value, shown so that one can see where it first differs from the other."""
    same = sum(takewhile(bool, map(operator.eq, value, other or "")))
    start = max(same - _LEAD_IN, 0) if len(value) > _SHOWN_CHARACTERS else 0
    end = start + _SHOWN_CHARACTERS
    if other is None or (not same and re.fullmatch("[!-~]+", value + other)):
        return escape(value[:end] + "…" * (len(value) > end))
    # Two characters can look alike, as a Latin and a Cyrillic A do, so the first is named.
    first = value[same : same + 1]
    marked = (
        Markup('<mark title="U+{:04X}">{}</mark>').format(ord(first), _visible(first, True))
        if first
        else ""
    )
    rest = _visible(value[same + 1 : end], is_spaced_oddly := value.split() == other.split())
    lead = "…" * bool(start) + _visible(value[start:same], is_spaced_oddly)
    return escape(lead) + marked + rest + "…" * (len(value) > end)


def _visible(text: str, with_spaces: bool) -> str:
    def sign(found: re.Match[str]) -> str:
        character = found[0]
        if character.isprintable() and not (with_spaces and character == " "):
            return character
        return _SPACE_SIGNS.get(character) or f"<U+{ord(character):04X}>"

    return re.sub(r"[^!-~]", sign, text)


templates.filters["beside"] = beside
