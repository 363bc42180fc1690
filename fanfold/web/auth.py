"""Access control: who a request is from, signing in and out, and checks of Host and Origin."""

import inspect
import ipaddress
from collections.abc import Awaitable, Callable
from urllib.parse import quote, urlencode, urlsplit

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fanfold.app import App
from fanfold.web.forms import Form
from fanfold.web.guessing import Guesses
from fanfold.web.rendering import page, path_of, prefix_of, redirect, wants_page
from fanfold.web.tokens import HOW_TO_SET_A_TOKEN, SESSION_SECONDS, Session, Token, User
from fanfold_shared.store import sign_outs

COOKIE = "fanfold_session"
UNGUESSABLE_CHARACTERS = 32

# The host application's answer to who has signed in there: a user, a name, or None for nobody.
FindUser = Callable[[Request], User | str | Awaitable[User | str | None] | None]

_NEED_NO_USER = ("/healthz", "/sign-in")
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


class Access:
    """The ways to get in."""

    def __init__(
        self, app: App, tokens: list[Token], own_auth: bool, find_user: FindUser | None
    ) -> None:
        self.tokens = tokens
        self.is_local_only = not (tokens or own_auth or find_user)
        self._app = app
        self._find_user = find_user
        self._guesses = Guesses()

    async def user_of(self, request: Request) -> User | None:
        if self._find_user:
            found = await run_in_threadpool(self._find_user, request)
            if found := await found if inspect.isawaitable(found) else found:
                return found if isinstance(found, User) else User(str(found))
        elif not self.tokens:
            # Starlette's AuthenticationMiddleware leaves its user here.
            theirs = request.scope.get("user")
            if getattr(theirs, "is_authenticated", False):
                return User(str(getattr(theirs, "display_name", theirs)))
            return User("a local user" if self.is_local_only else "an unnamed user")
        if not self.tokens:
            return None
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        token = await self._of_session(request)
        if not token and scheme.lower() == "bearer":
            token = await self.token_for(request, given)
        return token.user if token else None

    async def token_for(self, request: Request, given: str) -> Token | None:
        given, address = given.strip(), address_of(request)
        token = await self._guesses.check(
            address,
            (address, given),
            lambda: next((each for each in self.tokens if each.matches(given)), None),
        )
        # So that a guesser behind the same proxy cannot hold up those who have used it before.
        if token and len(given) >= UNGUESSABLE_CHARACTERS:
            self._guesses.trust((address, given))
        return token

    def begin_session(self, token: Token) -> Session:
        self._guesses.trust(session := token.new_session())
        return session

    async def _of_session(self, request: Request) -> Token | None:
        if not (session := Session.parse(request.cookies.get(COOKIE, ""))):
            return None
        # A cookie can be signed with a guess at the token, so it waits in the same line.
        token = await self._guesses.check(
            address_of(request),
            session,
            lambda: next((each for each in self.tokens if each.has_signed(session)), None),
        )
        if not token or await run_in_threadpool(sign_outs.has_ended, self._app.store, session.id):
            return None
        self._guesses.trust(session)
        request.state.fanfold_session = session
        return token


def address_of(request: Request) -> str:
    return request.client.host if request.client else "an unknown address"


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
        and is_loopback(address_of(request))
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

    def __init__(
        self, app: ASGIApp, access: Access, explain: Callable[[Request, Exception], Response]
    ) -> None:
        self._app = app
        self._access = access
        self._explain = explain

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_HEADERS)
                headers.setdefault("cache-control", "no-cache" if "etag" in headers else "no-store")
            await send(message)

        try:
            refusal = await self._admit(Request(scope)) if scope["type"] == "http" else None
        except Exception as error:
            refusal = self._explain(Request(scope), error)
        await (refusal or self._app)(scope, receive, send_with_headers)

    async def _admit(self, request: Request) -> Response | None:
        """Note who the user is. Raises, or sends a browser to sign in, if they may not do this."""
        if self._access.is_local_only and not _is_local(request):
            reason = "Without a token, Fanfold serves only this machine, at localhost."
            raise HTTPException(403, f"{reason} {HOW_TO_SET_A_TOKEN}")
        is_change, path = request.method not in ("GET", "HEAD"), path_of(request)
        if is_change and _is_cross_site(request):
            raise HTTPException(403, "A page on another site cannot make changes here.")
        if "\0" in path or b"%00" in request.scope["query_string"]:
            raise HTTPException(400, "An address cannot hold a NUL character.")
        if path in _NEED_NO_USER or path.startswith("/static/"):
            return None
        if user := await self._access.user_of(request):
            request.state.fanfold_user = user
            if is_change and user.read_only and path != "/sign-out":
                raise HTTPException(403, f"Nothing was changed: {user.name} may only look.")
            return None
        if not self._access.tokens:
            raise HTTPException(401, "Sign in to the site first, and then come back here.")
        if not wants_page(request):
            reason = "Send the token as `Authorization: Bearer TOKEN`."
            raise HTTPException(401, reason, {"www-authenticate": "Bearer"})
        query = request.scope["query_string"].decode("latin-1")
        back = "/" if is_change else quote(path) + (query and f"?{query}")
        return RedirectResponse(f"{prefix_of(request)}/sign-in?{urlencode({'next': back})}", 303)


@router.get("/sign-in")
def ask_for_token(request: Request, next: str = "/") -> Response:
    if not request.app.state.access.tokens:
        return redirect(request, "/")
    return page(request, "sign_in.html", next=next, refused=None)


@router.post("/sign-in")
async def sign_in(request: Request, form: Form) -> Response:
    access: Access = request.app.state.access
    back = form.get("next", "/")
    try:
        if not (token := await access.token_for(request, form.get("token", ""))):
            raise HTTPException(401, "That is not one of this dashboard's tokens.")
    except HTTPException as error:
        return page(request, "sign_in.html", error.status_code, next=back, refused=error.detail)
    # Keep one leading slash: "//host" would redirect to another site.
    response = RedirectResponse(f"{prefix_of(request)}/{back.lstrip('/')}", 303)
    response.set_cookie(
        COOKIE,
        str(access.begin_session(token)),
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
    if session := getattr(request.state, "fanfold_session", None):
        sign_outs.record(request.app.state.fanfold.store, session.id, session.expires)
    response = redirect(request, "/sign-in")
    response.delete_cookie(COOKIE, path=prefix_of(request) or "/")
    return response
