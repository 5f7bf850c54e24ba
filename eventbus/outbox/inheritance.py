"""What a new event takes from where it is published: a handler, a context or a transaction."""

from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple

from django.db import connections

from eventbus.conf import Connection
from eventbus.core.work import Delivery
from eventbus.database.drivers import transaction_state
from eventbus.formats.base import UNTYPED, Message
from eventbus.formats.context import event_id, lineage, text_headers
from eventbus.formats.tenants import header_text, tenant_of
from eventbus.tracing.context import Unit, current_context, handling, members, overlaid

_UNDECODED = Message(UNTYPED, None, None)


class Inherited(NamedTuple):
    headers: Mapping[str, str]
    correlation_id: str | None
    causation_id: str | None


class _BatchHeaders(NamedTuple):
    batch: Unit
    connection: Connection
    shared: Mapping[str, str]


# So that a batch handler which publishes for each event does not read all of them each time.
_last_batch: ContextVar[_BatchHeaders | None] = ContextVar("last_batch", default=None)


def inherit(connection: Connection, aggregate_id: str | None) -> Inherited:
    """For an event about to be published. `event_context` outranks the event being handled."""
    context, unit = current_context.get(), handling.get()
    if unit is None:
        return Inherited(context.headers, context.correlation_id, None)
    cause = _cause(members(unit), aggregate_id)
    if cause is None:
        headers = overlaid(_shared_headers(unit, connection), context.headers)
        return Inherited(headers, context.correlation_id, None)
    cause_id = event_id(cause.record, cause.message, cause.index)
    correlation_id = context.correlation_id
    if correlation_id is None:
        correlation_id = lineage(text_headers(cause.record, cause.message or _UNDECODED))[0]
    headers = overlaid(_passed_on(cause, connection), context.headers)
    return Inherited(headers, correlation_id or cause_id, cause_id)


def transaction_correlation_id(database: str | None, new_event_id: str) -> str | None:
    """The id of the first event of the open transaction, which may be this one."""
    state = None if database is None else transaction_state(connections[database])
    return None if state is None else str(state.setdefault("correlation_id", new_event_id))


def _cause(deliveries: Sequence[Delivery], aggregate_id: str | None) -> Delivery | None:
    """In a batch, the cause is the last event of the same aggregate, if there is one."""
    if len(deliveries) == 1:
        return deliveries[0]
    if aggregate_id is not None:
        for each in reversed(deliveries):
            if each.message is not None and each.message.aggregate_id == aggregate_id:
                return each
    return None


def _passed_on(delivery: Delivery, connection: Connection) -> dict[str, str]:
    """The settings of the connection that is published to say which headers it gets."""
    record, message, headers = delivery.record, delivery.message, {}
    for name in connection.propagate_headers:
        if (text := header_text(name, record, message)) is not None:
            headers[name] = text
    if outgoing := connection.tenant_header:
        incoming = current_context.get().incoming_tenant_header or outgoing
        if tenant := tenant_of(incoming, record, message):
            headers[outgoing] = tenant
    return headers


def _shared_headers(batch: Unit, connection: Connection) -> Mapping[str, str]:
    """Those on which all of the batch's events agree."""
    if not (connection.tenant_header or connection.propagate_headers):
        return {}
    last = _last_batch.get()
    if last is None or last.batch is not batch or last.connection is not connection:
        first, *others = (_passed_on(each, connection) for each in members(batch))
        shared = {
            name: text
            for name, text in first.items()
            if all(other.get(name) == text for other in others)
        }
        last = _BatchHeaders(batch, connection, shared)
        _last_batch.set(last)
    return last.shared
