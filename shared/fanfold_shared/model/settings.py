"""A deployment's settings, from arguments or else from FANFOLD_* variables."""

from typing import Any

from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from fanfold_shared.model.errors import UsageError


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FANFOLD_", env_ignore_empty=True)

    database_url: str | None = Field(None, repr=False)
    broker_url: str | None = Field(None, repr=False)
    namespace: str = Field("fanfold", pattern=r"^[\w.-]{1,64}$")
    # The most connections that one process opens to one database.
    pool_size: int = Field(32, ge=5)
    # Each alert is posted here as JSON.
    alert_webhook: str | None = Field(None, pattern=r"^https?://", repr=False)
    # And sent to each of these, which are Apprise's URLs with spaces between.
    alert_urls: str | None = Field(None, repr=False)
    # A run that has not moved for this long raises an alert.
    stall_seconds: float = Field(600, gt=0)
    retention_days: float = Field(30, gt=0)
    # How many lines of each kind a run keeps of what its code logs. 0 keeps none.
    log_lines: int = Field(10_000, ge=0, le=1_000_000)
    web_token: str | None = Field(None, repr=False)
    # Each is NAME:TOKEN, with spaces between.
    web_tokens: str | None = Field(None, repr=False)
    web_read_tokens: str | None = Field(None, repr=False)


def load_settings(**given: Any) -> Settings:
    try:
        return Settings(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:
        raise UsageError(f"Invalid setting: {faults_of(error)}.") from None


def faults_of(error: ValidationError) -> str:
    """Each field at fault and what is wrong with it. Values are left out: they may be secret."""
    return "; ".join(
        f"{'.'.join(map(str, fault['loc'])) or 'value'}: {fault['msg']}" for fault in error.errors()
    )
