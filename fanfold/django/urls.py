"""The dashboard, for staff: `path("fanfold/", include("fanfold.django.urls"))`."""

from functools import cache
from io import BytesIO
from itertools import chain
from typing import Any

from a2wsgi import ASGIMiddleware
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.views import redirect_to_login
from django.core.exceptions import PermissionDenied
from django.http import HttpRequest, HttpResponse, HttpResponseBase, StreamingHttpResponse
from django.urls import NoReverseMatch, re_path, reverse
from django.views.decorators.csrf import csrf_exempt

from fanfold.django import app
from fanfold.web import User, create_app

READ_ONLY_GROUP = "Fanfold read-only"
_USER = "fanfold.user"


@cache
def _dashboard() -> Any:
    web: Any = create_app(app, user=lambda request: request.scope["wsgi_environ"][_USER])
    return ASGIMiddleware(web)


@login_not_required  # it chooses the page to sign in at by itself
@csrf_exempt  # the dashboard refuses changes from other sites by their Origin
def dashboard(request: HttpRequest, path: str = "") -> HttpResponseBase:
    if not request.user.is_authenticated:
        return redirect_to_login(request.get_full_path(), _admins_sign_in())
    if not (request.user.is_active and request.user.is_staff):
        raise PermissionDenied("Fanfold's dashboard is for staff.")
    groups = getattr(request.user, "groups", None)  # a custom user model may have none
    is_reader = groups is not None and groups.filter(name=READ_ONLY_GROUP).exists()
    environ = request.META | {
        "SCRIPT_NAME": _as_wsgi(request.path.removesuffix(path).rstrip("/")),
        "PATH_INFO": _as_wsgi(f"/{path}"),
        "HTTP_HOST": request.get_host(),
        _USER: User(request.user.get_username(), read_only=is_reader),
        "CONTENT_LENGTH": str(len(request.body)),
        "wsgi.input": BytesIO(request.body),
        "wsgi.url_scheme": request.scheme,
    }
    head: list[Any] = []
    body = iter(_dashboard()(environ, lambda *given: head.extend(given)))
    first = next(body, b"")  # the head is known only now

    status, headers = int(head[0].split()[0]), dict(head[1])
    if "content-length" in headers:
        return HttpResponse(first + b"".join(body), status=status, headers=headers)
    return StreamingHttpResponse(chain([first], body), status=status, headers=headers)


def _as_wsgi(path: str) -> str:
    return path.encode().decode("latin-1")


def _admins_sign_in() -> str | None:
    try:
        return str(reverse("admin:login"))
    except NoReverseMatch:
        return None  # which stands for LOGIN_URL


app_name = "fanfold"
urlpatterns = [re_path(r"^(?P<path>.+)?$", dashboard, name="dashboard")]
