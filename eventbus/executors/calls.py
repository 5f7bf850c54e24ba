"""The one place where a call of a handler begins and ends, whichever executor makes it.

    own context -> span -> middleware -> inbox -> ownership check -> your handler
         ^ afterwards: is anything left uncommitted?

A call that returns has run its work and committed it. Otherwise it raises.
"""

import asyncio
import contextlib
import inspect
import os
import sys
import threading
import traceback
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import Any, NoReturn

from asgiref.sync import async_to_sync
from django.db import router

from eventbus.clock import uptime
from eventbus.conf import Connection
from eventbus.core.records import unpacked
from eventbus.core.work import Delivery
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.handlers import Handler, cannot_dedupe
from eventbus.executors.arguments import Arguments, LazyEnvelopes
from eventbus.executors.connections import of_this_thread
from eventbus.executors.dedupe import deduplicated
from eventbus.executors.failures import NotBegun, OwnershipLapsed
from eventbus.executors.middleware import HandlerCall, load_middleware, wrap
from eventbus.executors.timing import timed
from eventbus.tracing.context import (
    NO_CONTEXT,
    Call,
    EventContext,
    Unit,
    current_context,
    current_run,
    handling,
    members,
)
from eventbus.tracing.spans import has_provider, traced_call

_LAZY = (GeneratorType, AsyncGeneratorType, CoroutineType, map)

_forks = 0
"""How many forks lie between this process and the one that imported the module."""


def _count_fork() -> None:
    global _forks
    _forks += 1


os.register_at_fork(after_in_child=_count_fork)


def prepare(
    handler: Handler,
    connection: Connection,
    function: Callable[[Any], Any],
    *,
    shares_thread: bool = False,
) -> Call:
    """`function` as a callable of deliveries; a coroutine function for an async handler.

    It raises what the attempt raises. It returns the function's result, which may be a future
    that the delivery has to wait for. `shares_thread` says that other code runs on its threads.
    """
    arguments = Arguments(handler, connection.tenant_header)
    is_async = handler.policy.pool == "async"
    build: Callable[[Any], Any] = arguments.build
    if connection.middleware:
        build = _reusing_envelopes(arguments, handler)
    if handler.policy.batch is not None:
        build = _for_each(build)
    make_call = _async_call if is_async else _sync_call
    call = make_call(function, build, handler)
    if handler.dedupe:
        using = router.db_for_write(handler.saga) if handler.saga else connection.database
        call = deduplicated(call, handler, using)
    if connection.middleware:
        call = _through_middleware(call, handler, connection, arguments)
    call = traced_call(call, handler, connection)
    starting = NO_CONTEXT
    if connection.tenant_header is not None:
        starting = EventContext(incoming_tenant_header=connection.tenant_header)
    if connection.journal_days:
        call = timed(call, is_async=is_async)
    if is_async:
        return _with_handling(call, starting)
    return isolated(call, handler.name, shares_thread=shares_thread, starting=starting)


def prepare_direct(handler: Handler, connection: Connection) -> Call | None:
    """Like `prepare`, for a plain function that is given `RawEvent`s.

    None if the handler, or anything around it, needs more of every event than its data.
    """
    signature = handler.signature
    if signature.shape != "event" or not signature.events or handler.spans or handler.dedupe:
        return None
    if connection.middleware or connection.journal_days or connection.tenant_header:
        return None
    if has_provider():
        return None
    build: Callable[[Any], Any] = Arguments(handler, None).builder_for_raw_events()
    if handler.policy.batch is not None:
        build = _for_each(build)
    return isolated(_sync_call(handler.target, build, handler), handler.name)


def isolated(
    call: Call, name: str, *, shares_thread: bool = False, starting: EventContext = NO_CONTEXT
) -> Call:
    """Gives a synchronous `call` a copy of the context, and connections outside any transaction.

    A coroutine gets the same from its task, and from the threads that run its queries.
    """

    def isolated_call(unit: Unit) -> Any:
        opened = of_this_thread()
        if shares_thread:
            opened.begin_call()
        context = copy_context()
        context.run(handling.set, unit)
        if current_context.get() is not starting:
            context.run(current_context.set, starting)
        try:
            result = context.run(call, unit)
        except BaseException:
            opened.end_call(name, failed=True)
            raise
        if opened.watched:
            context.run(opened.end_call, name, failed=False)
        return result

    return isolated_call


def _with_handling(call: Call, starting: EventContext) -> Call:
    async def call_with_handling(unit: Unit) -> None:
        token = handling.set(unit)
        # Never reset: a task runs nothing but handlers, and each call comes through here.
        if current_context.get() is not starting:
            current_context.set(starting)
        try:
            await call(unit)
        finally:
            handling.reset(token)

    return call_with_handling


def _for_each(build: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda batch: [build(each) for each in batch]


def _sync_call(function: Callable[[Any], Any], build: Call, handler: Handler) -> Call:
    def call(unit: Unit) -> Any:
        argument, run, forks = build(unit), current_run.get(), _forks
        # Last of all, since the process may have been frozen at any point before.
        if run is not None and uptime() >= run.begin_by:
            raise OwnershipLapsed
        try:
            result = function(argument)
        finally:
            if forks != _forks:
                _exit_forked_child()
        return result if result is None else _run_result(result, handler)

    return call


def _async_call(function: Callable[[Any], Any], build: Call, handler: Handler) -> Call:
    async def call(unit: Unit) -> None:
        argument, run, forks = build(unit), current_run.get(), _forks
        if run is not None and uptime() >= run.begin_by:
            raise OwnershipLapsed
        try:
            result = await function(argument)
        finally:
            if forks != _forks:
                _exit_forked_child()
        if result is not None:
            await _await_all(result, handler)

    return call


def _run_result(result: Any, handler: Handler) -> Any:
    """Awaits, follows or rejects a plain function's result, if it is work that has yet to run."""
    if handler.dedupe and (isinstance(result, Future) or inspect.isawaitable(result)):
        raise cannot_dedupe(handler)
    if not handler.dedupe:
        result = _joined(result, (Future,), handler)
    if inspect.isawaitable(result):
        # A plain decorator hid a coroutine function.
        return async_to_sync(_await_all)(result, handler)
    if isinstance(result, Future):
        followed = Future[Any]()
        _follow(result, followed, handler)
        return followed
    _reject_lazy(result, handler)
    return result


async def _await_all(result: Any, handler: Handler) -> Any:
    result = _joined(result, (Future, asyncio.Future), handler)
    while isinstance(result, Future) or inspect.isawaitable(result):
        awaited = result
        result = await (asyncio.wrap_future(result) if isinstance(result, Future) else result)
        # Some clients are awaitable, and give themselves.
        if result is awaited:
            break
    _reject_lazy(result, handler)
    return result


def _joined(result: Any, kinds: tuple[type, ...], handler: Handler) -> Any:
    """For a list of futures, one that resolves after them all. Anything else is left as it is."""
    futures: list[Any] = [each for each in _items(result) if isinstance(each, kinds)]
    if not futures:
        return result
    _reject_lazy(result, handler)
    joined, lock, left = Future[None](), threading.Lock(), len(futures)
    # A cancelled coroutine must not cancel it.
    joined.set_running_or_notify_cancel()

    def resolved(_: object) -> None:
        nonlocal left
        with lock:
            left -= 1
            if left:
                return
        try:
            _reject_lazy([each.result() for each in futures], handler)
        except BaseException as error:
            joined.set_exception(error)
        else:
            joined.set_result(None)

    for future in futures:
        future.add_done_callback(resolved)
    return joined


def _items(result: Any) -> Collection[Any]:
    return result if isinstance(result, list | tuple | set) else ()


def _follow(future: Future[Any], followed: Future[Any], handler: Handler) -> None:
    """Resolves `followed` once `future`, and any future that it gives, has run its work."""

    def resolved(_: object) -> None:
        try:
            if isinstance(result := future.result(), Future):
                _follow(result, followed, handler)
                return
            _reject_lazy(result, handler)
        except BaseException as error:
            followed.set_exception(error)
        else:
            followed.set_result(result)

    future.add_done_callback(resolved)


def _reject_lazy(result: Any, handler: Handler) -> None:
    for each in _items(result) or [result]:
        if isinstance(each, _LAZY):
            raise ConfigurationError(
                "E117",
                f"{handler.name} returned a {type(each).__name__}, so none of its code has run.",
                "Run it in the handler, or remove the yield.",
            )


def _exit_forked_child() -> NoReturn:
    """A child that returned would go on as a worker, and end its parent's transaction."""
    error, status = sys.exception(), 0
    if isinstance(error, SystemExit):
        if error.code is not None:
            status = error.code if isinstance(error.code, int) else 1
    elif error is not None:
        traceback.print_exception(error)
        status = 1
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(status)


# Middleware


@dataclass(slots=True)
class _InMiddleware:
    """What the two ends of a chain of middleware share during one call."""

    unit: Unit
    envelopes: LazyEnvelopes
    not_begun: NotBegun | None = None
    """Middleware may swallow a handler's error, but not the fact that it was never called."""
    future: Future[Any] | None = None
    """What the handler returned, in case middleware does not pass it on."""


_in_middleware: ContextVar[_InMiddleware] = ContextVar("in_middleware")


def _reusing_envelopes(arguments: Arguments, handler: Handler) -> Callable[[Delivery], Any]:
    def build(delivery: Delivery) -> Any:
        # Taken out, so that middleware which calls again gets an event that no handler has changed.
        envelope = _in_middleware.get().envelopes.decoded.pop(delivery, None)
        if envelope is None:
            return arguments.build(delivery)
        return envelope if handler.signature.shape == "envelope" else envelope.event

    return build


def _through_middleware(
    call: Call, handler: Handler, connection: Connection, arguments: Arguments
) -> Call:
    @contextlib.contextmanager
    def outermost(unit: Unit) -> Iterator[HandlerCall]:
        decoded = [] if handler.signature.shape == "record" else members(unit)
        shared = _InMiddleware(unit, LazyEnvelopes(arguments, decoded))
        token = _in_middleware.set(shared)
        try:
            yield HandlerCall(
                subscriber=handler.subscriber.name,
                handler=handler.name,
                records=[unpacked(delivery.record) for delivery in members(unit)],
                envelopes=shared.envelopes,
                tenant=arguments.tenant(members(unit)[0]),
            )
        finally:
            _in_middleware.reset(token)
            if shared.not_begun is not None:
                raise shared.not_begun

    @contextlib.contextmanager
    def innermost() -> Iterator[Unit]:
        shared = _in_middleware.get()
        shared.not_begun = None
        try:
            yield shared.unit
        except NotBegun as error:
            shared.not_begun = error
            raise

    def call_handler(_: HandlerCall) -> Any:
        with innermost() as unit:
            result = call(unit)
        if isinstance(result, Future):
            _in_middleware.get().future = result
        return result

    async def await_handler(_: HandlerCall) -> None:
        with innermost() as unit:
            await call(unit)

    is_async = handler.policy.pool == "async"
    chain = wrap(
        await_handler if is_async else call_handler, load_middleware(connection), is_async=is_async
    )

    def call_chain(unit: Unit) -> Any:
        with outermost(unit) as handler_call:
            result = chain(handler_call)
            if result is not None:
                result = _run_result(result, handler)
            if isinstance(result, Future):
                return result
            return _in_middleware.get().future or result

    async def await_chain(unit: Unit) -> None:
        with outermost(unit) as handler_call:
            await _await_all(chain(handler_call), handler)

    return await_chain if is_async else call_chain
