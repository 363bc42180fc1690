"""Reads `--param name=value`. The job's pydantic model converts the text."""

import json
from typing import Annotated, Any

import typer

from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.jobs import Job

ParamOption = Annotated[
    list[str] | None,
    typer.Option(
        "--param", "-p", metavar="NAME=VALUE", help="Repeatable. Lists and objects: JSON."
    ),
]


def parse_params(pairs: list[str] | None, job: Job | None) -> dict[str, Any]:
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
            params[name] = json.loads(text) if is_json else text
        except (ValueError, RecursionError) as error:
            raise UsageError(f"--param {name} is not valid JSON: {error}.") from None
    return params
