"""The changes that both the API and the pages' forms can ask for."""

from typing import Annotated, Any, Literal

from fastapi import Depends, Request
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from fanfold.app import App
from fanfold_shared.store.scheduling import overrides
from fanfold_shared.store.work import control

RunAction = Literal["pause", "resume", "cancel", "retry"]
ScheduleAction = Literal["pause", "resume"]
Count = Annotated[int, Field(ge=1, lt=2**31)]


async def _app_of(request: Request) -> App:
    app: App = request.app.state.fanfold
    return app


TheApp = Annotated[App, Depends(_app_of)]


class Trigger(BaseModel):
    model_config = ConfigDict(extra="forbid")

    params: dict[str, Any] = Field(
        default={}, description="Checked against the job's params model."
    )
    key: str | None = Field(default=None, description="The same key gives the same run.")
    at: AwareDatetime | None = Field(default=None, description="Start no sooner than this.")
    slot: AwareDatetime | None = Field(default=None, description="Sets the run's `scheduled_for`.")
    rerun: bool = Field(default=False, description="Allow a slot that has been used.")
    limit: Count | None = Field(default=None, description="Pause after about this many rows.")

    def start(self, app: App, job: str) -> int:
        return app.trigger(job, db=None, **self.model_dump(exclude_defaults=True)).id


class Limits(BaseModel):
    """A limit that is left out stays as it is, and null goes back to the job's."""

    model_config = ConfigDict(extra="forbid")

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
