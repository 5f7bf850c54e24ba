"""One call of a handler, the same in every executor: middleware, the inbox, the user's code."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any
from uuid import UUID

from asgiref.sync import async_to_sync
from django.db import connections, transaction

from eventbus.conf import Connection
from eventbus.core.records import unpacked
from eventbus.core.work import Delivery
from eventbus.declare.envelope import delivery_uuid
from eventbus.declare.handlers import Handler, cannot_dedupe
from eventbus.executors.arguments import Arguments
from eventbus.executors.context import Unit, handling, members
from eventbus.executors.middleware import HandlerCall, load_middleware, wrap
from eventbus.formats.context import event_id
from eventbus.store import inbox
from eventbus.telemetry.traces import traced_call

Call = Callable[[Unit], Any]


def prepare(handler: Handler, connection: Connection, function: Callable[[Any], Any]) -> Call:
    """`function` as a callable of deliveries; a coroutine function for an async handler.

    It raises what the attempt raises. It returns the function's result, which may be a future
    that the delivery has to wait for.
    """
    arguments = Arguments(handler)
    build: Callable[[Any], Any] = arguments.build
    if handler.rules.batch is not None:
        build = _for_each(build)
    is_async = handler.rules.pool == "async"
    call = _async_call(function, build) if is_async else _sync_call(function, build, handler)
    if handler.dedupe:
        call = _once(call, handler, connection.database)
    if connection.middleware:
        call = _through_middleware(call, handler, connection, arguments)
    return traced_call(call, handler, connection)


def _for_each(build: Callable[[Delivery], Any]) -> Callable[[list[Delivery]], list[Any]]:
    return lambda deliveries: list(map(build, deliveries))


def _sync_call(function: Callable[[Any], Any], build: Call, handler: Handler) -> Call:
    def call(unit: Unit) -> Any:
        token = handling.set(unit)
        try:
            result = function(build(unit))
            return result if result is None else _settled(result, handler)
        finally:
            handling.reset(token)

    return call


def _settled(result: Any, handler: Handler) -> Any:
    if handler.dedupe and (isinstance(result, Future) or inspect.isawaitable(result)):
        raise cannot_dedupe(handler)
    if inspect.isawaitable(result):
        # A plain decorator hid a coroutine function. Dropping its result would lose the event.
        return async_to_sync(_await)(result)
    return result


async def _await(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _async_call(function: Callable[[Any], Any], build: Call) -> Call:
    async def call(unit: Unit) -> None:
        token = handling.set(unit)
        try:
            if isinstance(result := await function(build(unit)), Future):
                await asyncio.wrap_future(result)
        finally:
            handling.reset(token)

    return call


def _once(call: Call, handler: Handler, using: str) -> Call:
    def key(delivery: Delivery) -> UUID:
        message = delivery.message
        return delivery_uuid(
            handler.subscriber.name,
            handler.name,
            message.source if message else "",
            event_id(delivery.record, message, delivery.index),
        )

    def deduplicated(unit: Unit) -> Any:
        keyed: dict[UUID, Delivery] = {}
        for delivery in members(unit):
            keyed.setdefault(key(delivery), delivery)
        with transaction.atomic(using):
            if not (fresh := inbox.enter(keyed, using)):
                return None
            if isinstance(unit, list):
                unit = [delivery for key, delivery in keyed.items() if key in fresh]
            result = call(unit)
            if connections[using].needs_rollback:
                # Django would roll back in silence, and the event would pass for handled.
                raise transaction.TransactionManagementError(
                    f"{handler.name} returned from a broken transaction, so none of its writes "
                    "were kept. Put transaction.atomic() around the query whose error it catches."
                )
            return result

    return deduplicated


def _through_middleware(
    call: Call, handler: Handler, connection: Connection, arguments: Arguments
) -> Call:
    def describe(unit: Unit) -> HandlerCall:
        decoded = [] if handler.wants.shape == "record" else members(unit)
        return HandlerCall(
            subscriber=handler.subscriber.name,
            handler=handler.name,
            records=[unpacked(delivery.record) for delivery in members(unit)],
            envelopes=[arguments.envelope(delivery) for delivery in decoded],
        )

    def innermost(_: HandlerCall) -> Any:
        unit = handling.get()
        assert unit is not None
        return call(unit)

    async def async_innermost(described: HandlerCall) -> None:
        await innermost(described)

    factories = load_middleware(connection)
    if handler.rules.pool == "async":
        return _async_call(wrap(async_innermost, factories, is_async=True), describe)
    return _sync_call(wrap(innermost, factories, is_async=False), describe, handler)
