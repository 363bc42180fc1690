"""The changes that both the API and the pages' forms can ask for."""

import hashlib
from collections.abc import AsyncIterator, Mapping
from datetime import tzinfo
from typing import Annotated, Any, Literal, Self
from urllib.parse import parse_qsl

from fastapi import Depends, Request
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, ValidationError

from fanfold.app import App
from fanfold.run import Run
from fanfold.web import forms
from fanfold.web.auth import address_of
from fanfold.web.rendering import path_of
from fanfold_shared.model import actors
from fanfold_shared.model.errors import UsageError
from fanfold_shared.model.jobs import Job
from fanfold_shared.schedules.slots import read_when, start_of
from fanfold_shared.store.scheduling import overrides
from fanfold_shared.store.work import control

RunAction = Literal["pause", "resume", "cancel", "retry"]
ScheduleAction = Literal["pause", "resume"]
Count = Annotated[int, Field(ge=1, lt=2**31)]


async def _app_of(request: Request) -> App:
    app: App = request.app.state.fanfold
    return app


TheApp = Annotated[App, Depends(_app_of)]


async def as_the_user(request: Request) -> AsyncIterator[None]:
    """Have whatever a request changes recorded as its user's, with the note of its form."""
    user = getattr(request.state, "fanfold_user", None)
    if request.method != "POST" or not user:
        yield
        return
    path, body = path_of(request), await request.body()
    is_api = path.startswith("/api/")
    form = {} if is_api else dict(parse_qsl(body.decode(errors="replace")))
    once = request.headers.get("idempotency-key") or form.get("once")
    # One page's forms share their `once`, and a form can be sent again with other values.
    digest = once and hashlib.sha256(repr((once, path, body)).encode()).hexdigest()[:32]
    via = f"the {'API' if is_api else 'dashboard'} at {address_of(request)}"
    with actors.acting(actors.Actor(user.name, via, form.get("note"), digest or None)):
        yield


class Noted(BaseModel):
    model_config = ConfigDict(extra="forbid")

    note: str | None = Field(default=None, description="Why, for whoever reads the history.")


class Trigger(Noted):
    params: dict[str, Any] = Field(
        default={}, description="Checked against the job's params model."
    )
    key: str | None = Field(default=None, description="The same key gives the same run.")
    at: AwareDatetime | None = Field(default=None, description="Start no sooner than this.")
    slot: AwareDatetime | None = Field(default=None, description="Sets the run's `scheduled_for`.")
    rerun: bool = Field(default=False, description="Allow a slot that has been used.")
    limit: Count | None = Field(default=None, description="Pause after about this many rows.")

    @classmethod
    def from_form(cls, form: Mapping[str, str], job: Job | None, zone: tzinfo) -> Self:
        """What a trigger form asks for. Its times are in `zone`. Raises every fault at once."""
        asked: dict[str, Any] = {
            name: form[name] for name in ("key", "limit", "rerun") if name in form
        }
        faults: dict[str, str] = {}
        for name in form.keys() & {"at", "slot"}:
            try:
                asked[name] = start_of(read_when(form[name].strip(), zone, "It"), zone)
            except UsageError as error:
                faults[name] = str(error)
        try:
            params = forms.params_from(form, job)
        except forms.WrongFields as error:
            faults |= error.faults
        try:
            trigger = cls(**asked)
        except ValidationError as error:
            faults |= forms.faults_by_field(error)
        if faults:
            raise forms.WrongFields(faults)
        return trigger.model_copy(update={"params": params})  # which are checked already

    def send(self, app: App, job: str) -> Run:
        return app.trigger(job, db=None, **dict(self))

    def start(self, app: App, job: str) -> int:
        """For a form, whose user must not take an earlier run for a new one."""
        if (run := self.send(app, job)).notice:
            raise UsageError(run.notice)
        return run.id


class Limits(Noted):
    """A limit that is left out stays as it is, and null goes back to the job's."""

    concurrency: Count | None = Field(default=None, description="Threads, across the fleet.")
    rate: float | None = Field(
        default=None, gt=0, allow_inf_nan=False, description="Rows a second."
    )

    def apply(self, app: App, run_id: int) -> None:
        control.set_limits(app.store, run_id, **self.model_dump(exclude_unset=True))


def act_on_schedule(app: App, job: str, action: ScheduleAction) -> None:
    (overrides.pause if action == "pause" else overrides.resume)(app.store, job)


def act_on_run(app: App, run_id: int, action: RunAction) -> None:
    getattr(app.get_run(run_id), action)()
