"""Reads HTML forms, and makes the trigger form from a job's params model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import Depends, Request
from pydantic import ValidationError

from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.jobs import Job
from fanfold_shared.model.typed_json import loads

_TYPED_AS_TEXT = ("integer", "number", "string")
_BLANKS: dict[str, Any] = {"None": None, "Empty": ""}


async def _filled_fields(request: Request) -> dict[str, str]:
    """Blank fields are left out, so that they take their defaults."""
    return dict(parse_qsl((await request.body()).decode(errors="replace")))


Form = Annotated[dict[str, str], Depends(_filled_fields)]


class WrongFields(UsageError):
    """What is wrong with each field of a form, by its name. The name "" is the form as a whole."""

    def __init__(self, faults: dict[str, str]) -> None:
        super().__init__(" ".join(f"{name}: {it}" if name else it for name, it in faults.items()))
        self.faults = faults


def faults_by_field(error: ValidationError, prefix: str = "") -> dict[str, str]:
    """The first fault of each field. Values are left out: they may be secret."""
    faults: dict[str, str] = {}
    for fault in error.errors():
        name, *inner = fault["loc"] or ("",)
        # The branches of a union are in `loc` too, as in "list[int]".
        path = [f"item {it + 1}" if isinstance(it, int) else it for it in inner]
        where = ", ".join(part for part in path if part.replace(" ", "").isidentifier())
        message = fault["msg"].removeprefix("Value error, ").removesuffix(".")
        faults.setdefault(name and f"{prefix}{name}", f"{message}{where and f' ({where})'}.")  # type: ignore[arg-type]
    return faults


@dataclass(frozen=True)
class ParamField:
    name: str
    input: str  # text, date, choice or json
    required: bool
    default: str
    description: str
    choices: dict[str, str]  # labels, by their values as JSON
    blank: str | None  # None or Empty, where it may be that and leaving it blank means otherwise


def fields_of(job: Job) -> list[ParamField]:
    if job.options.params is None:
        return []
    schema = job.options.params.model_json_schema(by_alias=False)
    definitions = schema.get("$defs", {})
    schema = _resolved(schema, definitions)
    return [
        _field(name, described, definitions, required=name in schema.get("required", ()))
        for name, described in schema.get("properties", {}).items()
    ]


def _resolved(schema: dict[str, Any], definitions: Mapping[str, Any]) -> dict[str, Any]:
    return definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema


def _field(
    name: str, described: dict[str, Any], definitions: Mapping[str, Any], required: bool
) -> ParamField:
    every = [_resolved(each, definitions) for each in described.get("anyOf", [described])]
    options = [each for each in every if each.get("type") != "null"]
    only = options[0] if len(options) == 1 else {}
    choices = [True, False] if only.get("type") == "boolean" else only.get("enum", [])
    if "const" in only:
        choices = [only["const"]]
    if choices:
        kind = "choice"
    elif only.get("format") == "date":
        kind = "date"
    elif options and all(each.get("type") in _TYPED_AS_TEXT for each in options):
        kind = "text"  # numbers too, since a browser drops or rounds what it cannot read as one
    else:
        kind = "json"
    blank = None
    if len(options) < len(every) and described.get("default", ...) is not None:
        blank = "None"
    elif kind == "text" and only.get("type") == "string" and "format" not in only:
        blank = "Empty" if described.get("default") else None
    return ParamField(
        name=name,
        input=kind,
        required=required and not blank,
        default="" if described.get("default") is None else _label(described["default"]),
        description=described.get("description", ""),
        choices={json.dumps(choice): _label(choice) for choice in choices},
        blank=blank,
    )


def _label(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def params_from(form: Mapping[str, str], job: Job | None) -> Any:
    """The params in a trigger form. Without the job's code, the form has one field of JSON."""
    if job is None:
        return _without_code(form.get("params", "{}"))
    if job.options.params is None:
        return {}
    given, faults = {}, {}
    for field in fields_of(job):
        text = form.get(name := f"param.{field.name}")
        if field.blank and f"blank.{field.name}" in form:
            given[field.name] = _BLANKS[field.blank]
            if text:
                faults[name] = f"Give a value or tick {field.blank}, but not both."
        elif text:
            try:
                given[field.name] = text if field.input in ("text", "date") else loads(text)
            except (ValueError, RecursionError) as error:
                faults[name] = f'It must be JSON, such as [1, 0.5] or {{"a": "b"}}: {error}.'
    try:
        # Not strictly, as a form has only text where a strict model wants numbers and dates.
        params = job.options.params.model_validate(
            given, strict=False, by_name=True, by_alias=False
        )
    except ValidationError as error:
        raise WrongFields(faults_by_field(error, "param.") | faults) from None
    if faults:
        raise WrongFields(faults)
    return params


def _without_code(text: str) -> Any:
    try:
        params = loads(text, has_model=False)
    except (ValueError, RecursionError) as error:
        raise WrongFields({"params": f'It must be JSON, such as {{"a": 1}}: {error}.'}) from None
    if not isinstance(params, dict):
        raise WrongFields({"params": 'It must be a JSON object, such as {"a": 1}.'})
    return params
