"""A job as its code defines it, checked when it is defined."""

import functools
import inspect
import json
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import PydanticSerializationError, to_json

from fanfold_shared import schedules
from fanfold_shared.model import limits
from fanfold_shared.model.durations import to_seconds
from fanfold_shared.model.errors import UsageError, unknown
from fanfold_shared.model.hours import Hours
from fanfold_shared.model.retry import Retry
from fanfold_shared.model.settings import faults_of
from fanfold_shared.model.window_use import CodeUse, scan
from fanfold_shared.sources import Source

Handler = Callable[..., object]
Hook = TypeVar("Hook", bound=Handler)
Behind = Literal["all", "merge", "skip", "replace"]
Count = Annotated[int, Field(ge=1)]
QUEUE_PATTERN = r"^[\w.-]{1,64}$"
BATCH_TIMEOUT = 3600.0


class Options(BaseModel):
    """The options of `@app.job`."""

    model_config = ConfigDict(arbitrary_types_allowed=True, strict=True, frozen=True)

    name: str = Field(pattern=r"^\w[\w.:-]*$", max_length=limits.NAME_CHARACTERS)
    over: Source | Callable[[Any], Source] | None = None
    schedule: Any = None
    params: type[BaseModel] | None = None
    retry: Retry = Retry()
    timeout: Any = None
    queue: str = Field("default", pattern=QUEUE_PATTERN)
    concurrency: Count | None = None
    rate: float | None = Field(None, gt=0, allow_inf_nan=False)
    batch_size: Count | None = None
    writes_to: str | None = None
    behind: Behind | None = None
    max_runs: Count = 1
    pause_after_failures: Count | None = None
    during: str | None = None
    gentle: bool = True


class Job:
    """What `@app.job` returns. Calling it calls the handler."""

    def __init__(self, handler: Handler, app: Any, **given: Any) -> None:
        functools.update_wrapper(self, handler)
        self.handler = handler
        self.app = app
        self.options = _checked({"name": getattr(handler, "__name__", None)}, given)
        self.name = self.options.name
        self.is_plain = self.options.over is None
        self.hooks: dict[str, list[Handler]] = {"success": [], "failure": []}
        # The user's functions that a run calls.
        self._functions: list[object] = [handler, self.options.over]
        if isinstance(self.options.over, Source):
            self._functions += self.options.over.below
            self._functions += [self.options.over.call.function] if self.options.over.call else []
        self.was_seen_reading_window = False  # by this process, though its code does not show it
        self.waits_for_writers = True  # before `ctx.window` is read; not so in tests
        self.rests_as_asked = True  # after a call's `RetryAfter`; not so in tests
        self.timeout = None if self.is_plain else BATCH_TIMEOUT
        if self.options.timeout is not None:
            self.timeout = to_seconds(self.options.timeout, f"The timeout of job {self.name!r}")
        self._check_function(handler, ("ctx",) if self.is_plain else ("batch", "ctx"))
        if self.options.during is not None:
            Hours.parse(self.options.during)
        if self.options.schedule is not None:
            schedules.check(self.options.schedule)
            try:
                self.parse_params("{}")
            except UsageError as error:
                raise UsageError(f"{error} A scheduled job's params need defaults.") from None

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        return self.handler(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<Job {self.name}>"

    def on_success(self, hook: Hook) -> Hook:
        """Have `hook(ctx)` called once per run, after the last row."""
        self._check_function(hook, ("ctx",))
        self.hooks["success"].append(hook)
        self.also_calls(hook)
        return hook

    def on_failure(self, hook: Hook) -> Hook:
        """Have `hook(ctx)` called once when a run fails."""
        self._check_function(hook, ("ctx",))
        self.hooks["failure"].append(hook)
        self.also_calls(hook)
        return hook

    def also_calls(self, *functions: object) -> None:
        self._functions += functions
        vars(self).pop("code_use", None)

    @functools.cached_property
    def code_use(self) -> CodeUse:
        return scan(self._functions)

    @property
    def names_window(self) -> bool:
        """Whether the job's code shows a use of `ctx.window`."""
        return self.code_use.reads_window

    def definition(self) -> dict[str, Any]:
        """What a process that lacks this code needs in order to fire and settle the job."""
        options, schedule = self.options, self.options.schedule
        scheduled = schedule is not None
        return {
            "schedule": schedules.to_spec(schedule) if scheduled else None,
            "behind": options.behind,
            "plain": self.is_plain,
            "reads_window": self.names_window,
            "hooks": [kind for kind, hooks in self.hooks.items() if hooks],
            "hold_for": options.retry.hold_for if options.retry.attempts > 1 else 0,
            **options.model_dump(
                include={"queue", "concurrency", "rate", "max_runs", "pause_after_failures"}
            ),
            **options.model_dump(include={"during", "gentle"}, exclude_defaults=True),
        }

    def parse_params(self, stored: str) -> BaseModel | None:
        model = self.options.params
        try:
            return model.model_validate_json(stored, by_name=True) if model else None
        except ValidationError as error:
            raise UsageError(f"Invalid params for job {self.name!r}: {faults_of(error)}.") from None

    def read_params(
        self, given: Mapping[str, Any] | BaseModel | None, strict: bool | None = None
    ) -> BaseModel | None:
        """`strict=False` is for values that came as JSON, which has no dates or Decimals."""
        model = self.options.params
        if model is None:
            if given:
                raise UsageError(
                    f"Job {self.name!r} takes no params. Give it a pydantic model with params=."
                )
            return None
        if isinstance(given, Mapping) and model.model_config.get("extra") != "allow":
            known = {*model.model_fields, *model.model_json_schema().get("properties", ())}
            for name in given.keys() - known:
                raise unknown(f"param of job {self.name!r}:", name, known)
        try:
            return model.model_validate({} if given is None else given, strict=strict, by_name=True)
        except ValidationError as error:
            raise UsageError(f"Invalid params for job {self.name!r}: {faults_of(error)}.") from None

    def dump_params(self, given: Mapping[str, Any] | BaseModel | None) -> str:
        """Validate params and give them as stored, with their defaults filled in."""
        if (params := self.read_params(given)) is None:
            return "{}"
        stored = params_as_json(params)
        read_back = self.parse_params(stored)
        if read_back is None or read_back.__dict__ != params.__dict__:
            raise UsageError(
                f"The params of job {self.name!r} change when they are stored as JSON and read "
                "back. Keep secrets in the environment, and make validators repeatable."
            )
        return stored

    def _check_function(self, function: Handler, arguments: tuple[str, ...]) -> None:
        require_ordinary(function, f"Job {self.name!r}")
        try:
            inspect.signature(function, follow_wrapped=False).bind(*arguments)
        except TypeError:
            raise UsageError(
                f"Job {self.name!r} calls this function as fn({', '.join(arguments)}). A job with "
                "over= takes (batch, ctx); a job without it, and a hook, take (ctx)."
            ) from None


def require_ordinary(function: Callable[..., object], user: str) -> None:
    called = (function, inspect.unwrap(function), type(function).__call__)
    lazy = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    if any(is_lazy(each) for is_lazy in lazy for each in called):
        raise UsageError(
            f"{user} needs an ordinary function: an async or generator function returns before it "
            "does its work. To await a call for each row, give the async function to the source, "
            "as in over=Rows(table).map(fn). Otherwise call asyncio.run() inside an ordinary one."
        )


def params_as_json(params: Mapping[str, Any] | BaseModel | None) -> str:
    try:
        stored = to_json(params or {}, by_alias=False, round_trip=True)
    except PydanticSerializationError as error:
        raise UsageError(f"Params must be storable as JSON: {error}.") from None
    if len(stored) > limits.PARAMS_BYTES:
        raise UsageError(
            f"Params take {len(stored):,} bytes, and the limit is {limits.PARAMS_BYTES:,}. "
            "Put the data in a table or a file, and pass its name."
        )
    if not isinstance(json.loads(stored), dict):
        raise UsageError("Params must be a dict or a pydantic model with named fields.")
    return stored.decode()


def _checked(defaults: dict[str, Any], given: dict[str, Any]) -> Options:
    for option in given.keys() - Options.model_fields.keys():
        raise unknown("job option", option, Options.model_fields)
    chosen = defaults | {option: value for option, value in given.items() if value is not None}
    over = chosen.get("over")
    if over is not None and (
        isinstance(over, type) or not (isinstance(over, Source) or callable(over))
    ):
        raise UsageError(
            f"over= of job {chosen['name']!r} takes Rows(...), Items(...), Range(...), Broadcast() "
            f"or a function of ctx that returns one, not {over!r:.60}."
        )
    try:
        return Options(**chosen)
    except ValidationError as error:
        raise UsageError(f"Invalid option of job {chosen['name']!r}: {faults_of(error)}.") from None
