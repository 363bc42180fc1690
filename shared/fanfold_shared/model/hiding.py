"""Hides secrets in text that users' code wrote, before others can read it."""

import os
import re
from collections.abc import Iterable

HIDDEN = "***"
_WORDS = (
    *("password", "passwd", "passphrase", "pwd", "secret", "token", "credential", "signature"),
    *("authorization", "cookie", "webhook", "apikey", "accesskey", "privatekey"),
    *("password_hash", "secret_key_base"),
    *(f"{kind}{dash}key" for kind in ("api", "access", "private", "secret") for dash in "_-"),
)
_NAME = f"(?:{'|'.join(_WORDS)})"
_SECRET_NAME = re.compile(rf"{_NAME}(?![a-z])|credentials", re.IGNORECASE)
_QUOTED = r"""b?"(?:\\.|[^"\\\n])*"|b?'(?:\\.|[^'\\\n])*'|\\"[^\n]*?\\" """.strip()
_VALUE = rf"{_QUOTED}|\[[^\[\]\n]*\]|(?:basic |bearer |digest |token )?[^\s,&;]+"
# Each is what leads up to a secret, and then the secret.
_FORMS = (
    (r"\bcookie:[ \t]*", r"[^\s=;]+=[^\s;]*(?:; ?[^\s=;]+=[^\s;]*)*"),
    (rf"""(?:{_NAME}|credentials|[?&](?:key|sig))(?:\\?["'])?[ \t]*(?:=>|[=:])[ \t]*""", _VALUE),
    (rf"\bbearer |--(?:[a-z]+-)?{_NAME} ", _VALUE),
    (rf"""\(b?["'][\w-]*{_NAME}["'], """, rf"(?:{_QUOTED})(?=\))"),  # a pair in a list of headers
    (rf"<[\w:]*{_NAME}>", r"[^<]+(?=</)"),
)
_NAMED_VALUE = re.compile("|".join(f"({lead})(?:{value})" for lead, value in _FORMS), re.IGNORECASE)
_IN_URL = r"(://[^\s:/]{0,256}:)[^\s/]{1,512}(?=@)"
_IN_QUERY = r"([?&](?:(?:ssl)?password|passwd|pwd)=)[^\s&'\"]+"
_PASSWORD = re.compile(f"{_IN_URL}|{_IN_QUERY}", re.IGNORECASE)
_PRIVATE_KEY = re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)(?:(?!-----END).)*", re.DOTALL)
_SIGNS = (*_WORDS, "://", "key=", "sig=", "bearer ", "private key")
_SHORTEST = 8  # a shorter value, such as "true" or "test", would be found in ordinary text


def hide_in_urls(text: str) -> str:
    return _PASSWORD.sub(rf"\1\2{HIDDEN}", text)


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


class Secrets:
    """These values, those of the environment's secret variables, and what is named a secret."""

    def __init__(self, known: Iterable[str | None] = ()) -> None:
        of_environment = (
            value
            for name, value in os.environ.items()
            if (is_secret_name(name) or name.endswith("_KEY")) and not os.path.exists(value)
        )
        values = {each for each in (*known, *of_environment) if each and len(each) >= _SHORTEST}
        self._values = sorted(values, key=len, reverse=True)

    def may_be_in(self, text: str) -> bool:
        """Much quicker than `hide`, and can be asked of many lines at once."""
        lower = text.lower()
        return any(each in lower for each in _SIGNS) or any(each in text for each in self._values)

    def hide(self, text: str) -> str:
        if not self.may_be_in(text):
            return text
        for value in self._values:
            text = text.replace(value, HIDDEN)
        text = _PRIVATE_KEY.sub(rf"\1{HIDDEN}", hide_in_urls(text))
        return _NAMED_VALUE.sub(lambda found: "".join(found.groups("")) + HIDDEN, text)
