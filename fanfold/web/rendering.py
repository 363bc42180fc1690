"""Renders templates and errors as responses, with the filters that format numbers and times."""

from http import HTTPStatus
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, RedirectResponse, Response

from fanfold.web import filters

templates = Environment(
    loader=PackageLoader("fanfold.web"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.filters.update(filters.ALL)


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
    state = request.app.state
    common = {
        "base": prefix_of(request),
        "path": path_of(request),
        "namespace": state.fanfold.deployment.settings.namespace,
        "can_sign_out": state.token is not None,
    }
    text = templates.get_template(template).render(common | values)
    return HTMLResponse(text.encode(errors="backslashreplace"), status)


def see(request: Request, path: str) -> Response:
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
