"""Reads HTML forms, and makes the trigger form from a job's params model."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import parse_qsl

from fastapi import Depends, Request

from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.jobs import Job

_INPUT_BY_TYPE = {"integer": "number", "number": "number", "string": "text"}


async def _filled_fields(request: Request) -> dict[str, str]:
    """Blank fields are left out, so that they take their defaults."""
    return dict(parse_qsl((await request.body()).decode(errors="replace")))


Form = Annotated[dict[str, str], Depends(_filled_fields)]


@dataclass(frozen=True)
class ParamField:
    name: str
    input: str  # text, number, date, choice or json
    required: bool
    default: str
    description: str
    choices: dict[str, str]  # labels, by their values as JSON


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
    options = [_resolved(each, definitions) for each in described.get("anyOf", [described])]
    options = [each for each in options if each.get("type") != "null"]
    only = options[0] if len(options) == 1 else {}
    choices = [True, False] if only.get("type") == "boolean" else only.get("enum", [])
    if choices:
        kind = "choice"
    elif only.get("format") == "date":
        kind = "date"
    elif options and all(each.get("type") in _INPUT_BY_TYPE for each in options):
        # A Decimal is a number or a string, and stays exact as text.
        kind = _INPUT_BY_TYPE[only.get("type", "string")]
    else:
        kind = "json"
    return ParamField(
        name=name,
        input=kind,
        required=required,
        default="" if described.get("default") is None else _label(described["default"]),
        description=described.get("description", ""),
        choices={json.dumps(choice): _label(choice) for choice in choices},
    )


def _label(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def params_from(form: Mapping[str, str], job: Job | None) -> Any:
    """The params in a trigger form. Without the job's code, the form has one field of JSON."""
    if job is None:
        return _parsed("params", form.get("params", "{}"))
    return {
        field.name: text if field.input in ("text", "date") else _parsed(field.name, text)
        for field in fields_of(job)
        if (text := form.get(f"param.{field.name}"))
    }


def _parsed(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} must be JSON, such as 3, [1, 2] or {{}}: {error}.") from None
