"""Access control: the token, the session cookie, signing in, and checks of Host and Origin."""

import hmac
import ipaddress
import time
from dataclasses import dataclass
from urllib.parse import urlencode, urlsplit

from fastapi import APIRouter, Request, Response
from starlette.datastructures import MutableHeaders
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fanfold.web.forms import Form
from fanfold.web.rendering import page, path_of, prefix_of, problem, redirect, wants_page
from fanfold_shared.model.errors import UsageError

COOKIE = "fanfold_session"
SESSION_SECONDS = 7 * 24 * 3600
TOKEN_CHARACTERS = 16
HOW_TO_SET_A_TOKEN = "Set FANFOLD_WEB_TOKEN, for example to the output of `openssl rand -hex 24`."

_NEED_NO_TOKEN = ("/healthz", "/sign-in")
_FROM_A_PROXY = ("forwarded", "x-forwarded-for", "x-forwarded-host", "x-real-ip")
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cross-origin-resource-policy": "same-origin",
}

router = APIRouter(include_in_schema=False)


@dataclass(frozen=True, repr=False)
class Token:
    secret: str

    def matches(self, given: str) -> bool:
        return _same(given.strip(), self.secret)

    def new_session(self) -> str:
        """A cookie's value: an expiry time signed with the token. Changing the token voids it."""
        return self._signed(str(int(time.time()) + SESSION_SECONDS))

    def admits(self, request: Request) -> bool:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and self.matches(given):
            return True
        session = request.cookies.get(COOKIE, "")
        ends = session.partition(".")[0]
        return _same(session, self._signed(ends)) and int(ends) > time.time()

    def _signed(self, ends: str) -> str:
        signature = hmac.new(self.secret.encode(), f"session {ends}".encode(), "sha256")
        return f"{ends}.{signature.hexdigest()}"


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())


def checked_token(secret: str | None) -> Token | None:
    if secret is None:
        return None
    secret = secret.strip()  # one that was read from a file ends in a newline
    if len(secret) < TOKEN_CHARACTERS or not (secret.isascii() and secret.isprintable()):
        raise UsageError(
            f"The dashboard's token needs at least {TOKEN_CHARACTERS} characters, all printable "
            f"ASCII. {HOW_TO_SET_A_TOKEN}"
        )
    return Token(secret)


def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host.lower() == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _is_local(request: Request) -> bool:
    """Whether the request comes straight from this machine.

    The check of the Host header stops DNS rebinding in a browser. Other clients can forge that
    header, so the peer's address is checked too.
    """
    try:
        host = urlsplit(f"//{request.headers.get('host', '')}").hostname or ""
    except ValueError:
        return False
    return (
        is_loopback(host)
        and request.client is not None
        and is_loopback(request.client.host)
        and not any(header in request.headers for header in _FROM_A_PROXY)
    )


def _is_cross_site(request: Request) -> bool:
    """Whether another site's page sent this. Browsers set these headers, and pages cannot."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


class AccessControl:
    """ASGI middleware that refuses requests that are not allowed, and adds security headers."""

    def __init__(self, app: ASGIApp, token: Token | None, own_auth: bool) -> None:
        self._app = app
        self._token = token
        self._own_auth = own_auth

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("cache-control", "no-cache" if "etag" in headers else "no-store")
            await send(message)

        refusal = self._refusal(Request(scope)) if scope["type"] == "http" else None
        await (refusal or self._app)(scope, receive, send_with_headers)

    def _refusal(self, request: Request) -> Response | None:
        if not (self._token or self._own_auth or _is_local(request)):
            reason = "Without a token, Fanfold serves only this machine, at localhost."
            return problem(request, 403, f"{reason} {HOW_TO_SET_A_TOKEN}")
        if request.method not in ("GET", "HEAD") and _is_cross_site(request):
            return problem(request, 403, "A page on another site cannot make changes here.")
        path = path_of(request)
        if "\0" in path or b"%00" in request.scope["query_string"]:
            return problem(request, 400, "An address cannot hold a NUL character.")
        is_open = path in _NEED_NO_TOKEN or path.startswith("/static/")
        if not self._token or is_open or self._token.admits(request):
            return None
        if wants_page(request):
            back = urlencode({"next": path if request.method == "GET" else "/"})
            return RedirectResponse(f"{prefix_of(request)}/sign-in?{back}", 303)
        refusal = problem(request, 401, "Send the token as `Authorization: Bearer TOKEN`.")
        refusal.headers["www-authenticate"] = "Bearer"
        return refusal


@router.get("/sign-in")
def ask_for_token(request: Request, next: str = "/") -> Response:
    if not request.app.state.token:
        return redirect(request, "/")
    return page(request, "sign_in.html", next=next, refused=False)


@router.post("/sign-in")
def sign_in(request: Request, form: Form) -> Response:
    token: Token | None = request.app.state.token
    back = form.get("next", "/")
    if not token or not token.matches(form.get("token", "")):
        return page(request, "sign_in.html", 401, next=back, refused=True)
    # Keep one leading slash: "//host" would redirect to another site.
    response = redirect(request, "/" + back.lstrip("/"))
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
    response = redirect(request, "/sign-in")
    response.delete_cookie(COOKIE, path=prefix_of(request) or "/")
    return response
