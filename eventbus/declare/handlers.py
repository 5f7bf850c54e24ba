"""A handler with its defaults applied and its annotation read."""

import concurrent.futures
import inspect
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from celery import Task

from eventbus.core.work import HandlerPolicy
from eventbus.declare.annotations import HandlerSignature, read_signatures, returned_type
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.events import dotted_name
from eventbus.declare.options import Rate, parse_rate
from eventbus.declare.subscribers import HandlerDeclaration, SubscriberOptions

Kind = Literal["thread", "async", "celery"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Handler:
    """A function as the handler of one aggregate.

    A function that handles several has a `Handler` for each. They differ only in `aggregate` and
    `signature`, so they are one handler to the engine, and any of them can run any delivery.
    """

    subscriber: SubscriberOptions
    aggregate: str
    target: Any
    """The function, or the Celery task."""
    signature: HandlerSignature
    spans: Mapping[str, HandlerSignature] | None = None
    """If the function handles several aggregates, what it takes of each."""
    policy: HandlerPolicy
    """Its `pool` is the handler's `Kind`."""
    dedupe: bool = False
    timeout: float | None = None
    rate: Rate | str | None = None
    """As it was declared."""
    former_names: tuple[str, ...] = ()
    """From `renamed_from`, oldest first. It takes over the rows stored under them."""
    saga: type[Any] | None = None
    """The model whose steps it runs. Its inbox is in that model's database."""

    @property
    def name(self) -> str:
        return self.policy.name

    @property
    def names(self) -> tuple[str, ...]:
        return (*self.former_names, self.name)

    @property
    def signatures(self) -> Mapping[str, HandlerSignature]:
        """What its function takes of each of its aggregates."""
        return self.spans or {self.aggregate: self.signature}


def function_of(target: Any) -> Callable[..., Any]:
    function: Callable[..., Any] = target.run if isinstance(target, Task) else target
    return function


def require_outermost(target: Any) -> None:
    """Raises if the handler's name is bound to a wrapper around it, which events would bypass."""
    function = function_of(target)
    outer: Any = sys.modules.get(function.__module__)
    for part in getattr(function, "__qualname__", "").split("."):
        outer = getattr(outer, part, None)
    if outer is None or outer is target or not _wraps(outer, target):
        return
    if isinstance(outer, Task):
        raise ConfigurationError(
            "E118",
            f"{dotted_name(function)} has its task decorator above @handler, so its events would "
            "be handled in the consumer and never reach Celery.",
            "Put @handler on top, and the task decorator under it.",
        )
    raise ConfigurationError(
        "E118",
        f"{dotted_name(function)} has a decorator above @handler, which its events would bypass.",
        "Put @handler on top, and the other decorators under it.",
    )


def _wraps(outer: Any, inner: Any) -> bool:
    def is_inner(layer: Any) -> bool:
        # A task with bind=True wraps a method.
        return layer is inner or getattr(layer, "__func__", None) is inner

    return is_inner(inspect.unwrap(outer, stop=is_inner))


def resolve(
    declaration: HandlerDeclaration,
    subscriber: SubscriberOptions,
    signatures: Mapping[str, HandlerSignature] | None = None,
) -> list[Handler]:
    """A handler for each aggregate. `signatures` takes the place of the annotation."""
    options, target = declaration.options, declaration.target
    function = function_of(target)
    batch, former = options.get("batch"), options.get("renamed_from", ())
    given_rate = options.get("rate")
    rate = Rate(given_rate) if isinstance(given_rate, str) else given_rate
    if signatures is None:
        signatures = read_signatures(function, declaration.aggregate, batch=batch is not None)
    first = next(iter(signatures))
    handler = Handler(
        subscriber=subscriber,
        aggregate=first,
        target=target,
        signature=signatures[first],
        spans=signatures if len(signatures) > 1 else None,
        policy=HandlerPolicy(
            name=options.get("name") or dotted_name(function),
            pool=_kind(target),
            batch=batch,
            retry=options.get("retry", subscriber.retry),
            on_failure=options.get("on_failure", subscriber.on_failure),
            rate=parse_rate(rate.limit) if rate else None,
            rate_per=rate.per if rate else None,
            rate_is_shared=rate is not None and rate.shared,
            wait=options.get("wait"),
            debounce=options.get("debounce"),
            names_superseded="debounce" in options and options.get("dedupe", subscriber.dedupe),
        ),
        dedupe=options.get("dedupe", subscriber.dedupe),
        timeout=options.get("timeout"),
        rate=given_rate,
        former_names=(former,) if isinstance(former, str) else tuple(former),
        saga=declaration.saga,
    )
    if handler.dedupe and (
        handler.policy.pool == "async" or returned_type(function) is concurrent.futures.Future
    ):
        raise cannot_dedupe(handler)
    return [replace(handler, aggregate=name, signature=own) for name, own in signatures.items()]


def cannot_dedupe(handler: Handler) -> ConfigurationError:
    return ConfigurationError(
        "E116",
        f"{handler.name} has dedupe=True, but a coroutine or a future cannot hold a Django "
        "transaction.",
        "Make it a plain function, or set dedupe=False and use Envelope.idempotency_key.",
    )


def _kind(target: Any) -> Kind:
    function = function_of(target)
    is_task = isinstance(target, Task)
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigurationError(
            "E117",
            f"{dotted_name(function)} is a generator, so calling it would run none of its code.",
            "Remove the yield.",
        )
    if is_task and is_async:
        raise ConfigurationError(
            "E117",
            f"{dotted_name(function)} is a coroutine, which Celery would never await.",
            "Remove either `async` or the task decorator.",
        )
    if is_task:
        return "celery"
    return "async" if is_async else "thread"
