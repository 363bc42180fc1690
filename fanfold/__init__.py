"""Run a scheduled job over millions of rows on every worker you have, evenly and exactly once."""

from fanfold.app import App
from fanfold.files.kinds import CsvFile, ExcelFile, ParquetFile
from fanfold.run import Run
from fanfold_shared.model.alert import Alert
from fanfold_shared.model.errors import FanfoldError, UsageError
from fanfold_shared.model.jobs import Job
from fanfold_shared.model.retry import Permanent, Retry, RetryAfter
from fanfold_shared.schedules import After, Cron, Delay, Every
from fanfold_shared.sources import Broadcast, Items, Range, Rows
from fanfold_workers.batch import Batch
from fanfold_workers.context import Context

__all__ = [
    "After",
    "Alert",
    "App",
    "Batch",
    "Broadcast",
    "Context",
    "Cron",
    "CsvFile",
    "Delay",
    "Every",
    "ExcelFile",
    "FanfoldError",
    "Items",
    "Job",
    "ParquetFile",
    "Permanent",
    "Range",
    "Retry",
    "RetryAfter",
    "Rows",
    "Run",
    "UsageError",
]
