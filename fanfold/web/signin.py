"""Trades the token for a session cookie."""

from fastapi import APIRouter, Request, Response

from fanfold.web.forms import Form
from fanfold.web.guard import COOKIE, SESSION_SECONDS, Token
from fanfold.web.rendering import page, prefix_of, see

router = APIRouter(include_in_schema=False)


@router.get("/sign-in")
def ask_for_token(request: Request, next: str = "/") -> Response:
    if not request.app.state.token:
        return see(request, "/")
    return page(request, "sign_in.html", next=next, refused=False)


@router.post("/sign-in")
def sign_in(request: Request, form: Form) -> Response:
    token: Token | None = request.app.state.token
    back = form.get("next", "/")
    if not token or not token.matches(form.get("token", "")):
        return page(request, "sign_in.html", 401, next=back, refused=True)
    # Keep one leading slash: "//host" would redirect to another site.
    response = see(request, "/" + back.lstrip("/"))
    response.set_cookie(
        COOKIE,
        token.new_session(),
        max_age=SESSION_SECONDS,
        path=prefix_of(request) or "/",
        secure=request.url.scheme == "https"
        or request.headers.get("origin", "").startswith("https:"),
        httponly=True,
        samesite="lax",  # so that the link in an alert opens its run
    )
    return response


@router.post("/sign-out")
def sign_out(request: Request) -> Response:
    response = see(request, "/sign-in")
    response.delete_cookie(COOKIE, path=prefix_of(request) or "/")
    return response
