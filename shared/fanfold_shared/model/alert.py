"""What `@app.on_alert` hooks get, and the webhook as JSON."""

from datetime import datetime

from pydantic import BaseModel, ConfigDict


class Alert(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    id: int  # the same on every try at delivery
    namespace: str
    kind: str
    job: str
    run_id: int | None
    message: str
    repeats: int  # how many more alerts of this kind it stands for
    raised_at: datetime

    def __str__(self) -> str:
        more = f" (and {self.repeats:,} more like it)" if self.repeats else ""
        return f"[{self.kind}] {self.job}: {self.message}{more}"
