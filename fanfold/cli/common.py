"""What all commands share: finding the app, and printing users' text as text."""

import importlib
import os
import re
import sys
import traceback
from typing import Annotated

import typer
from rich.console import Console

from fanfold.app import App
from fanfold_shared.model.error_text import in_words
from fanfold_shared.model.errors import UsageError

AppOption = Annotated[
    str | None,
    typer.Option("--app", "-A", envvar="FANFOLD_APP", help="module:app, found from this folder."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
MOST_THREADS = 1024

output = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
errors = Console(markup=False, highlight=False, emoji=False, soft_wrap=True, stderr=True)
# Control characters, Unicode's line separators and right-to-left marks, and lone surrogates, which
# cannot be printed.
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object) -> str:
    """The text on one line, with control characters escaped so that a terminal cannot obey them."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], str(text))


def plain_lines(text: object) -> str:
    """Like `plain`, for text such as a traceback whose line breaks should stay."""
    return "\n".join(map(plain, str(text).split("\n")))


def load_app(path: str | None) -> App:
    if not path:
        raise UsageError("Name your app with --app module:app, or set FANFOLD_APP.")
    module_name, _, name = path.partition(":")
    module_name = module_name.removesuffix(".py").replace(os.sep, ".")
    sys.path.insert(0, os.getcwd())
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise UsageError(f"Cannot import the app {path!r}{_place_and_cause(error)}") from None
    app = getattr(module, name or "app", None)
    if not isinstance(app, App):
        apps = [
            f"{module_name}:{key}" for key, value in vars(module).items() if isinstance(value, App)
        ]
        cure = f"Use --app {apps[0]}." if apps else "Define one with app = fanfold.App()."
        raise UsageError(f"{path!r} is not a Fanfold app. {cure}")
    return app


def load_app_or_tables(path: str | None) -> App:
    """Load the app if one is named, or else an empty app that only knows the database.

    Commands that only read or change Fanfold's tables then work without the jobs' code.
    """
    if path:
        return load_app(path)
    app = App()
    if not app.deployment.settings.database_url and not os.path.exists("fanfold.db"):
        raise UsageError("Name your app with --app module:app, or set FANFOLD_DATABASE_URL.")
    return app


def _place_and_cause(error: Exception) -> str:
    if isinstance(error, SyntaxError):
        return f" ({error.filename}, line {error.lineno}): {type(error).__name__}: {error.msg}"
    own = [at for at in traceback.extract_tb(error.__traceback__) if _is_users(at.filename)]
    place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
    return f"{place}: {in_words(error)}"


def _is_users(filename: str) -> bool:
    return filename.startswith(os.getcwd()) and "site-packages" not in filename
