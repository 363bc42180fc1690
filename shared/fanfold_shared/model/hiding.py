"""Hides secrets in text that users' code wrote, before others can read it."""

import os
import re
from collections.abc import Iterable

from fanfold_shared.model.error_text import without_passwords

HIDDEN = "***"
_WORDS = (
    *("password", "passwd", "passphrase", "pwd", "secret", "token", "credential", "signature"),
    *("authorization", "cookie", "webhook", "apikey", "accesskey", "privatekey"),
    *(f"{kind}{dash}key" for kind in ("api", "access", "private", "secret") for dash in "_-"),
)
_NAME = f"(?:{'|'.join(_WORDS)})"
_SECRET_NAME = re.compile(rf"{_NAME}(?![a-z])|credentials", re.IGNORECASE)
_VALUE = r"""b?"(?:\\.|[^"\\\n])*"|b?'(?:\\.|[^'\\\n])*'|(?:basic |bearer |token )?[^\s,&;]+"""
_NAMED_VALUE = re.compile(
    rf"""((?:{_NAME}|credentials|[?&](?:key|sig))["']?[ \t]*[=:][ \t]*|\bbearer )(?:{_VALUE})""",
    re.IGNORECASE,
)
_PRIVATE_KEY = re.compile(r"(-----BEGIN [A-Z ]*PRIVATE KEY-----)(?:(?!-----END).)*", re.DOTALL)
_SIGNS = (*_WORDS, "://", "key=", "sig=", "bearer ", "private key")
_SHORTEST = 8  # a shorter value, such as "true" or "test", would be found in ordinary text


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


class Secrets:
    """These values, those of the environment's secret variables, and what is named a secret."""

    def __init__(self, known: Iterable[str | None]) -> None:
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
        text = _PRIVATE_KEY.sub(rf"\1{HIDDEN}", without_passwords(text))
        return _NAMED_VALUE.sub(rf"\1{HIDDEN}", text)
