"""The options that commands share, and how `--app` and `--param` are read."""

import importlib
import os
import sys
import traceback
from typing import Annotated, Any

import typer

from fanfold.app import App
from fanfold_shared.model import typed_json
from fanfold_shared.model.error_text import in_words
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.jobs import Job

AppOption = Annotated[
    str | None,
    typer.Option("--app", "-A", envvar="FANFOLD_APP", help="module:app, found from this folder."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
NoteOption = Annotated[str | None, typer.Option(help="Why, for whoever reads the history.")]
MOST_THREADS = 1024

ParamOption = Annotated[
    list[str] | None,
    typer.Option(
        "--param", "-p", metavar="NAME=VALUE", help="Repeatable. Lists and objects: JSON."
    ),
]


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


def parse_params(pairs: list[str] | None, job: Job | None) -> Any:
    """Read `--param name=value` pairs. Most stay text, which the job's params model converts."""
    model = job.options.params if job else None
    textual = {
        each
        for name, field in (model.model_fields if model else {}).items()
        if field.annotation in (str, str | None)
        for each in (name, field.alias)
    }
    params: dict[str, Any] = {}
    for pair in pairs or ():
        name, equals, text = pair.partition("=")
        if not (name and equals):
            raise UsageError(
                f"--param takes NAME=VALUE, as in --param day=2030-01-31, not {pair!r}."
            )
        if name in params:
            raise UsageError(f"--param {name} is given twice. Give a list as JSON: {name}=[1,2].")
        is_json = name not in textual and (text.startswith(("[", "{")) or text == "null")
        try:
            params[name] = typed_json.loads(text, has_model=bool(model)) if is_json else text
        except (ValueError, RecursionError) as error:
            raise UsageError(f"--param {name} is not valid JSON: {error}.") from None
    return job.read_params(params, strict=False) if job and params else params
