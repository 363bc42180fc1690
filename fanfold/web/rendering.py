"""Renders templates and errors as responses, with the filters that format numbers and times."""

import json
import math
import re
import secrets
from datetime import UTC, datetime
from decimal import Decimal
from http import HTTPStatus
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from fanfold.status.models import format_duration
from fanfold.web.wording import in_page_words
from fanfold_shared.schedules.zones import find_zone

NOTHING = "\N{EN DASH}"
_ROUND_SECONDS = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200)
_MOST_TICKS = 5
_REFUSAL_COOKIE = "fanfold_refusal"  # carries a message back to the page that the user was on
_COOKIE_CHARACTERS = 3_000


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


def stamp(moment: datetime, zone: str | None = None) -> str:
    return f"{moment.astimezone(find_zone(zone)) if zone else moment:%Y-%m-%d %H:%M:%S %Z}"


def exact(moment: datetime, zone: str) -> str:
    """As it can be typed, and with the offset that tells two 01:30s of one night apart."""
    return moment.astimezone(find_zone(zone)).isoformat(" ")


def dated(moment: datetime, zone: str) -> str:
    """For lists. A phone may break the line after the day."""
    local = moment.astimezone(find_zone(zone))
    clock = f"{local:%H:%M:%S}".removesuffix(":00")
    element = Markup('<time datetime="{}"><span>{}</span> <span>{} {}</span></time>')
    return element.format(moment.isoformat(), f"{local:%Y-%m-%d}", clock, local.tzname())


def relative(moment: datetime | None, zone: str = "UTC") -> str:
    if moment is None:
        return NOTHING
    ahead = (moment - datetime.now(UTC)).total_seconds()
    words = (
        f"in {estimate(ahead)}" if ahead > 0 else f"{estimate(-ahead)} ago" if ahead < -1 else "now"
    )
    element = Markup('<time datetime="{}" title="{}">{}</time>')
    return element.format(moment.isoformat(), stamp(moment, zone), words)


def ticks(seconds: float) -> dict[float, str]:
    """The labels of a time axis, at round intervals."""
    least = seconds / _MOST_TICKS
    steps = (0.01, 0.05, 0.1, 0.2, 0.5, *_ROUND_SECONDS, math.ceil(least / 86400) * 86400)
    step = next(step for step in steps if step >= least)
    size, unit = (3600, "h") if step >= 3600 else (60, "min") if step >= 60 else (1, "s")
    moments = (count * step for count in range(int(seconds * 0.94 / step) + 1))
    return {moment: f"{moment / size:g} {unit}" for moment in moments}


def axis_top(most: float) -> float:
    """A round number a little above."""
    size = 10.0 ** math.floor(math.log10(most))
    return next(step * size for step in (1.2, 1.5, 2, 3, 4, 5, 6, 8, 10) if step * size > most)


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
_MORE_FILTERS = exact, dated, axis_top, in_page_words
templates.filters.update({each.__name__: each for each in (*_FILTERS, *_MORE_FILTERS)})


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
    carried = unquote(request.cookies.get(_REFUSAL_COOKIE, ""))
    values["refusal"] = values.get("refusal") or carried
    text = templates.get_template(template).render(common | values)
    response = HTMLResponse(text.encode(errors="backslashreplace"), status)
    if carried:
        response.delete_cookie(_REFUSAL_COOKIE, path=prefix_of(request) or "/")
    return response


def redirect(request: Request, path: str) -> Response:
    """Redirect to a page of the dashboard, under whatever prefix it is mounted."""
    return RedirectResponse(prefix_of(request) + quote(path), 303)


def problem(request: Request, status: int, message: str) -> Response:
    """An error: JSON for a program, and for a browser a page, if possible the one that it is on."""
    message = message.encode(errors="backslashreplace").decode()
    if not wants_page(request):
        return JSONResponse({"detail": message}, status)
    if request.method == "POST" and (back := _page_it_came_from(request)):
        response = RedirectResponse(back, 303)
        words, prefix = quote(message, safe="")[:_COOKIE_CHARACTERS], prefix_of(request) or "/"
        response.set_cookie(_REFUSAL_COOKIE, words, max_age=30, path=prefix, httponly=True)
        return response
    title = HTTPStatus(status).phrase.capitalize()
    is_reading = request.method == "GET"
    return page(
        request, "problem.html", status, title=title, message=message, code=status, again=is_reading
    )


def _page_it_came_from(request: Request) -> str | None:
    """The address of a page of this dashboard, without its host."""
    host = request.headers.get("host")
    try:
        source = urlsplit(request.headers.get("referer", ""))
    except ValueError:
        return None
    is_own = source.netloc == host or request.headers.get("sec-fetch-site") == "same-origin"
    # "//host" and "/\\host" would lead to another site.
    is_page = re.match(rf"{re.escape(prefix_of(request))}/(?![/\\])", source.path)
    return f"{source.path}?{source.query}".removesuffix("?") if is_own and is_page else None
