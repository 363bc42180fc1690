"""OpenTelemetry spans, for an application that has set it up. Others never import it."""

import sys
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from fanfold_shared.model.error_text import report_of, summary_of

SCOPE = "trigger span"  # among the values that are stored with a run


def is_set_up() -> bool:
    trace = sys.modules.get("opentelemetry.trace")
    provider = getattr(trace, "get_tracer_provider", None)
    return bool(trace and provider and not isinstance(provider(), trace.ProxyTracerProvider))


def current() -> str | None:
    """The caller's span, as a W3C traceparent."""
    if not is_set_up():
        return None
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    carrier: dict[str, str] = {}
    TraceContextTextMapPropagator().inject(carrier)
    return carrier.get("traceparent")


def span(name: str, fields: Mapping[str, Any], trigger: str | None) -> AbstractContextManager[Any]:
    """A run can last for hours, so its spans link to the trigger's trace, and are not in it."""
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    context = TraceContextTextMapPropagator().extract({"traceparent": trigger or ""})
    linked = trace.get_current_span(context).get_span_context()
    return trace.get_tracer("fanfold").start_as_current_span(
        name,
        kind=trace.SpanKind.CONSUMER,
        attributes={f"fanfold.{field}": value for field, value in fields.items()},
        links=[trace.Link(linked)] if linked.is_valid else [],
    )


def note_failure(failed: Any, error: BaseException) -> None:
    """As `record_exception` does, but with no password in the text."""
    from opentelemetry.trace import StatusCode

    parts = {"type": type(error).__name__, "message": summary_of(error)}
    parts["stacktrace"] = report_of(error)
    failed.add_event("exception", {f"exception.{name}": text for name, text in parts.items()})
    failed.set_status(StatusCode.ERROR, summary_of(error))
