"""Renders templates and errors as responses, with the filters that format numbers and times."""

import json
import math
import re
import secrets
from datetime import UTC, datetime
from decimal import Decimal
from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from fanfold.status.models import format_duration

NOTHING = "\N{EN DASH}"
_ROUND_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200)
_MOST_TICKS = 5


def number(value: float | Decimal | None) -> str:
    """Counts and Decimals are exact. Floats are measurements, and are rounded."""
    if value is None:
        return NOTHING
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{value:,f}" if isinstance(value, Decimal) else f"{value:,}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float | None) -> str:
    """Rounded down, so that 100% means all."""
    return NOTHING if share is None else f"{math.floor(share * 100 + 1e-9)}%"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    if 0 < seconds < 0.001:
        return f"{seconds * 1e6:.0f} \N{MICRO SIGN}s"
    return f"{max(seconds, 0) * 1000:.0f} ms" if seconds < 0.9995 else format_duration(seconds)


def estimate(seconds: float | None) -> str:
    """A duration in whole seconds."""
    return NOTHING if seconds is None else format_duration(math.ceil(seconds)).replace(".0 ", " ")


def with_code(message: str) -> Markup:
    """Fanfold's messages put commands between backticks."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(message))))


def stamp(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S %Z}"


def relative(moment: datetime | None) -> str:
    if moment is None:
        return NOTHING
    ahead = (moment - datetime.now(UTC)).total_seconds()
    words = f"in {estimate(ahead)}" if ahead > 0 else f"{estimate(-ahead)} ago"
    element = Markup('<time datetime="{}" title="{}">{}</time>')
    return element.format(moment.isoformat(), stamp(moment), words)


def ticks(seconds: float) -> dict[float, str]:
    """The labels of a time axis, at round intervals."""
    least = seconds / _MOST_TICKS
    steps = (0.01, 0.05, 0.1, 0.2, 0.5, *_ROUND_SECONDS, math.ceil(least / 86400) * 86400)
    step = next(step for step in steps if step >= least)
    size, unit = (3600, "h") if step >= 3600 else (60, "min") if step >= 60 else (1, "s")
    moments = (count * step for count in range(int(seconds * 0.94 / step) + 1))
    return {moment: f"{moment / size:g} {unit}" for moment in moments}


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


templates = Environment(
    loader=PackageLoader("fanfold.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
_FILTERS = number, counted, percent, duration, estimate, with_code, stamp, relative, ticks, as_json
templates.filters.update({each.__name__: each for each in _FILTERS})


def prefix_of(request: Request) -> str:
    return quote(request.scope.get("root_path", "").rstrip("/"))


def path_of(request: Request) -> str:
    """The path below the prefix."""
    path: str = request.scope["path"]
    root = request.scope.get("root_path", "").rstrip("/")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


def wants_page(request: Request) -> bool:
    accepts_html = "text/html" in request.headers.get("accept", "")
    return accepts_html and not path_of(request).startswith("/api/")


def page(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    state, user = request.app.state, getattr(request.state, "fanfold_user", None)
    common = {
        "base": prefix_of(request),
        "path": path_of(request),
        "namespace": state.fanfold.deployment.settings.namespace,
        "can_sign_out": hasattr(request.state, "fanfold_session"),
        "user": user,
        "can_change": not (user and user.read_only),
        "once": secrets.token_hex(16),
    }
    text = templates.get_template(template).render(common | values)
    return HTMLResponse(text.encode(errors="backslashreplace"), status)


def redirect(request: Request, path: str) -> Response:
    """Redirect to a page of the dashboard, under whatever prefix it is mounted."""
    return RedirectResponse(prefix_of(request) + quote(path), 303)


def problem(request: Request, status: int, message: str) -> Response:
    """An error response: a page for a browser, and JSON for any other client."""
    message = message.encode(errors="backslashreplace").decode()
    if not wants_page(request):
        return JSONResponse({"detail": message}, status)
    title = HTTPStatus(status).phrase.capitalize()
    is_reading = request.method == "GET"
    return page(
        request, "problem.html", status, title=title, message=message, code=status, again=is_reading
    )
