"""Which handlers each subscriber has had, so that one that moves to another is noticed."""

import logging
import uuid
from collections.abc import Mapping, Sequence

from django.db.models import QuerySet

from eventbus.conf import Connection
from eventbus.database.inserts import insert
from eventbus.database.waits import short_transaction
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.handlers import Handler
from eventbus.models import KnownHandler

logger = logging.getLogger("eventbus")

_NAMESPACE = uuid.UUID("3d1b7c55-0f6e-4c7a-8f52-9a4e6b2d81c0")


def register(
    subscriber: str, group: str, declared: Mapping[str, Sequence[Handler]], connection: Connection
) -> None:
    """Records a subscriber's handlers, given those that today's code declares for each.

    Raises `ConfigurationError` if one of them has come from another subscriber.
    """
    in_code = {
        (name, handler_name)
        for name, handlers in declared.items()
        for handler in handlers
        for handler_name in handler.names
    }
    with short_transaction(connection.database):
        known = list(_rows(connection))
        own = {row.handler for row in known if row.subscriber == subscriber}
        gone = [r for r in known if not r.forgotten and (r.subscriber, r.handler) not in in_code]
        new = {each.name: each for each in declared[subscriber] if each.name not in own}.values()
        for handler in new:
            if own.isdisjoint(handler.names):
                _compare(handler, group, [r for r in gone if r.aggregate in handler.signatures])
        rows = [_row(handler, group, connection) for handler in new]
        insert(rows, connection.database, unless_same="id")


def forget(connection: Connection, subscriber: str, handler: str | None) -> list[str]:
    """Lets the subscriber's handlers, or one, start afresh elsewhere. Returns their names."""
    rows = [
        row
        for row in _rows(connection)
        if row.subscriber == subscriber and handler in (None, row.handler)
    ]
    # The rows stay, so that old code that restarts during the deploy does not seem to have moved.
    _rows(connection).filter(pk__in=[row.pk for row in rows]).update(forgotten=True)
    return sorted(row.handler for row in rows)


def _compare(new: Handler, group: str, gone: Sequence[KnownHandler]) -> None:
    subscriber = new.subscriber.name
    # A function's dotted name changes with its module.
    function_names = {name.rpartition(".")[2] for name in new.names}
    for old in gone:
        if old.subscriber == subscriber:
            logger.warning(
                "%s has a new handler, %s, and no longer has %s. If that is a rename, add "
                'renamed_from="%s", so that its dead letters and its inbox follow.',
                *(subscriber, new.name, old.handler, old.handler),
            )
        elif old.group != group and old.handler.rpartition(".")[2] in function_names:
            first = "" if new.spans else f'"{new.aggregate}", '
            raise ConfigurationError(
                "E127",
                f'{new.name} has moved from the subscriber "{old.subscriber}" to "{subscriber}", '
                "which has its own offsets and its own inbox, so it would repeat or miss events.",
                f'Keep it where it was, with @Subscriber("{old.subscriber}").handler'
                f'({first}name="{old.handler}"). If it is meant to start afresh, run '
                f"`manage.py eventbus forget {old.subscriber} --handler {old.handler}`.",
            )


def _rows(connection: Connection) -> QuerySet[KnownHandler]:
    return KnownHandler.objects.using(connection.database).filter(
        service_id=_service_id(connection)
    )


def _service_id(connection: Connection) -> uuid.UUID:
    return uuid.uuid5(_NAMESPACE, connection.prefixed(connection.service))


def _row(handler: Handler, group: str, connection: Connection) -> KnownHandler:
    service_id, subscriber = _service_id(connection), handler.subscriber.name
    return KnownHandler(
        id=uuid.uuid5(service_id, ascii((subscriber, handler.name))),
        service_id=service_id,
        subscriber=subscriber,
        group=group,
        handler=handler.name,
        aggregate=handler.aggregate,
    )
