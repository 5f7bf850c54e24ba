"""OpenTelemetry spans. Until a tracer provider is set, nothing is imported or wrapped."""

import sys
from collections.abc import Callable
from typing import Any

from eventbus.conf import Connection
from eventbus.declare.handlers import Handler
from eventbus.formats.base import Draft


def traced_draft(draft: Draft, connection: Connection) -> Draft:
    """With the trace's context among its headers, which go wherever the event does."""
    if not has_provider():
        return draft
    from eventbus.tracing.opentelemetry import create

    return create(draft, connection)


def traced_call(
    call: Callable[[Any], Any], handler: Handler, connection: Connection
) -> Callable[[Any], Any]:
    """Decided once for a handler, and not for each event."""
    if not has_provider():
        return call
    from eventbus.tracing.opentelemetry import Processing

    processing = Processing(call, handler, connection)
    return processing.run_async if handler.policy.pool == "async" else processing.run


def has_provider() -> bool:
    # Whoever sets one has imported this module. It may be only half loaded, on another thread.
    trace: Any = sys.modules.get("opentelemetry.trace")
    return hasattr(trace, "get_tracer_provider") and not isinstance(
        trace.get_tracer_provider(), trace.ProxyTracerProvider | trace.NoOpTracerProvider
    )
