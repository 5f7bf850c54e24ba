"""The spans, named as in OpenTelemetry's conventions for messaging."""

from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import contextmanager
from functools import partial
from typing import Any

import msgspec
from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode

from eventbus.conf import Connection
from eventbus.core.retry import Defer
from eventbus.core.work import Delivery
from eventbus.declare.handlers import Handler
from eventbus.formats.base import Draft, Message
from eventbus.formats.context import event_id, text_headers
from eventbus.formats.keys import likely_id
from eventbus.text import printable

_MOST_LINKS = 128
_LONGEST_TEXT = 255
_UNDECODED = Message("", None, None)

_tracer = trace.get_tracer("eventbus")
_OWN_SYSTEMS = ("database", "nats")


def create(draft: Draft, connection: Connection) -> Draft:
    """A context that the caller put in the headers is the parent only if no span is current."""
    parent = context.get_current()
    if not trace.get_current_span().get_span_context().is_valid:
        parent = _context_in(draft.headers, parent)
    attributes = {
        **_operation("create", draft.topic, connection),
        **_event(draft.id, draft.type, draft.aggregate_id),
    }
    span = _tracer.start_span(f"create {draft.topic}", parent, SpanKind.PRODUCER, attributes)
    span.end()
    replaced = propagate.get_global_textmap().fields
    headers = {name: text for name, text in draft.headers.items() if name.lower() not in replaced}
    propagate.inject(headers, trace.set_span_in_context(span, parent))
    return msgspec.structs.replace(draft, headers=headers)


class Processing:
    """One span for each attempt, which lasts until the handler is finished."""

    def __init__(
        self, call: Callable[[Any], Any], handler: Handler, connection: Connection
    ) -> None:
        self._call = call
        self._handler = handler
        self._connection = connection

    def run(self, unit: Delivery | list[Delivery]) -> Any:
        with self._attempt(unit) as span:
            result = self._call(unit)
        if isinstance(result, Future):
            result.add_done_callback(partial(_end_with_future, span))
        else:
            span.end()
        return result

    async def run_async(self, unit: Delivery | list[Delivery]) -> None:
        with self._attempt(unit) as span:
            await self._call(unit)
        span.end()

    @contextmanager
    def _attempt(self, unit: Delivery | list[Delivery]) -> Iterator[Span]:
        """Ends the span only on a failure."""
        span, parent = self._start(unit)
        token = context.attach(trace.set_span_in_context(span, parent))
        try:
            yield span
        except BaseException as error:
            _end(span, error)
            raise
        finally:
            context.detach(token)

    def _start(self, unit: Delivery | list[Delivery]) -> tuple[Span, context.Context]:
        first = unit[0] if isinstance(unit, list) else unit
        record, message = first.record, first.message
        attributes: dict[str, str | int] = {
            **_operation("process", record.topic, self._connection),
            "eventbus.subscriber": self._handler.subscriber.name,
            "eventbus.handler": self._handler.name,
        }
        if isinstance(unit, list):
            # A span has one parent, so a batch starts a trace, with links to its events' traces.
            parent = context.Context()
            related = [trace.get_current_span(_context_of(each)) for each in unit[:_MOST_LINKS]]
            attributes["messaging.batch.message_count"] = len(unit)
        else:
            parent = _context_of(unit)
            related = []
            attributes |= _event(
                event_id(record, message, unit.index),
                message.type if message else None,
                message.aggregate_id if message else likely_id(record.key),
            )
            attributes["messaging.destination.partition.id"] = str(record.partition)
            attributes["messaging.kafka.offset"] = record.offset
            attributes["eventbus.attempt"] = unit.attempt
        # In a worker, Celery's own instrumentation may have a span open for the task.
        contexts = [each.get_span_context() for each in (trace.get_current_span(), *related)]
        links = [Link(each) for each in contexts if each.is_valid]
        name = f"process {record.topic}"
        return _tracer.start_span(name, parent, SpanKind.CONSUMER, attributes, links), parent


def _operation(name: str, topic: str, connection: Connection) -> dict[str, str]:
    return {
        "messaging.system": connection.scheme if connection.scheme in _OWN_SYSTEMS else "kafka",
        "messaging.operation.name": name,
        "messaging.operation.type": name,
        "messaging.destination.name": topic,
    }


def _event(id: str, type: str | None, aggregate_id: str | None) -> dict[str, str]:
    named = {
        "messaging.message.id": id,
        "cloudevents.event_type": type,
        "eventbus.aggregate_id": aggregate_id,
    }
    return {name: printable(text, _LONGEST_TEXT) for name, text in named.items() if text}


def _context_of(delivery: Delivery) -> context.Context:
    headers = text_headers(delivery.record, delivery.message or _UNDECODED)
    return _context_in(headers, context.Context())


def _context_in(headers: Mapping[str, str], base: context.Context) -> context.Context:
    """CloudEvents' tracing extension has the same fields under a prefix. Plain ones win."""
    lowered = {name.lower(): text for name, text in headers.items()}
    carrier = {name.removeprefix("ce_"): text for name, text in lowered.items()} | lowered
    try:
        return propagate.extract(carrier, base)
    except Exception:
        # Whatever a propagator makes of a foreign header, the event must still be handled.
        return base


def _end_with_future(span: Span, future: Future[Any]) -> None:
    _end(span, CancelledError() if future.cancelled() else future.exception())


def _end(span: Span, error: BaseException | None) -> None:
    if isinstance(error, Defer):
        span.set_attribute("eventbus.deferred_seconds", error.seconds)
    elif error is not None:
        span.record_exception(error)
        span.set_attribute("error.type", type(error).__qualname__)
        span.set_status(StatusCode.ERROR, type(error).__qualname__)
    span.end()
