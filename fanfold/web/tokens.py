"""The dashboard's tokens, the users that they stand for, and the cookies that they sign."""

import hmac
import secrets
import time
from dataclasses import dataclass, field
from typing import NamedTuple

from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.settings import Settings

SESSION_SECONDS = 7 * 24 * 3600
TOKEN_CHARACTERS = 16
HOW_TO_SET_A_TOKEN = "Set FANFOLD_WEB_TOKEN, for example to the output of `openssl rand -hex 24`."


@dataclass(frozen=True)
class User:
    """`name` is recorded with each change that they make."""

    name: str
    read_only: bool = False


class Session(NamedTuple):
    """A cookie's value."""

    expires: int
    id: str
    signature: str

    def __str__(self) -> str:
        return ".".join(map(str, self))

    @classmethod
    def parse(cls, cookie: str) -> "Session | None":
        """None if it has expired. Nothing else is checked."""
        try:
            expires, name, signature = cookie.split(".")
            return cls(int(expires), name, signature) if int(expires) > time.time() else None
        except ValueError:
            return None


@dataclass(frozen=True)
class Token:
    secret: str = field(repr=False)
    user: User

    def matches(self, given: str) -> bool:
        return _same(given, self.secret)

    def new_session(self) -> Session:
        """Signed with the token, so that changing the token ends it."""
        expires, name = int(time.time()) + SESSION_SECONDS, secrets.token_hex(16)
        return Session(expires, name, self._signature(expires, name))

    def has_signed(self, session: Session) -> bool:
        return _same(session.signature, self._signature(session.expires, session.id))

    def _signature(self, expires: int, name: str) -> str:
        signed = f"session {expires} {name}".encode()
        return hmac.new(self.secret.encode(), signed, "sha256").hexdigest()


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(), expected.encode())


def tokens_of(settings: Settings, shared: str | None = None) -> list[Token]:
    """`shared` takes the place of FANFOLD_WEB_TOKEN."""
    shared = settings.web_token if shared is None else shared
    tokens = [
        *_named("FANFOLD_WEB_TOKENS", settings.web_tokens, read_only=False),
        *_named("FANFOLD_WEB_READ_TOKENS", settings.web_read_tokens, read_only=True),
    ]
    if shared is not None:
        secret = shared.strip()  # one that was read from a file ends in a newline
        tokens.append(Token(_checked(secret, "The dashboard's token"), User("the shared token")))
    if len({token.secret for token in tokens}) < len(tokens):
        raise UsageError("Two of the dashboard's tokens are the same. Give each user their own.")
    return tokens


def _named(variable: str, entries: str | None, read_only: bool) -> list[Token]:
    tokens = []
    # An error gives an entry's number, since any of its text may be the secret.
    for number, entry in enumerate((entries or "").replace(",", " ").split(), 1):
        name, colon, secret = entry.partition(":")
        if not (name and colon):
            raise UsageError(
                f"Entry {number} of {variable} has no name. Write NAME:TOKEN, with spaces between."
            )
        tokens.append(
            Token(_checked(secret, f"Token {number} of {variable}"), User(name, read_only))
        )
    return tokens


def _checked(secret: str, which: str) -> str:
    if len(secret) < TOKEN_CHARACTERS or not (secret.isascii() and secret.isprintable()):
        raise UsageError(
            f"{which} needs at least {TOKEN_CHARACTERS} characters, all printable ASCII. "
            "`openssl rand -hex 24` makes one."
        )
    return secret
