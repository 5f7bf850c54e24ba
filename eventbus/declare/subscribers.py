"""`Subscriber` and `@handler`. They only record declarations, which `registry.py` resolves."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeVar, Unpack, overload

from eventbus.core.retry import RetryPolicy
from eventbus.core.work import OnFailure, Ordering
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.options import NAME, HandlerOptions, check_options

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class SubscriberOptions:
    name: str
    _: KW_ONLY
    concurrency: int = 16
    async_concurrency: int = 1000
    celery_concurrency: int = 1000
    ordering: Ordering = "key"
    start: Literal["earliest", "latest"] | datetime = "earliest"
    max_pending: int = 10_000
    max_pending_bytes: int = 32 * 1024 * 1024
    group: str | None = None
    connection: str = "default"
    retry: RetryPolicy = field(default_factory=RetryPolicy)
    on_failure: OnFailure = "hold"
    dedupe: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and NAME.fullmatch(self.name)):
            raise ConfigurationError(
                "E120",
                f"{self.name!r} cannot name a subscriber.",
                "Use up to 200 letters, digits, dots, dashes and underscores.",
            )
        check_options(f'Subscriber("{self.name}")', vars(self), vars(self))


class Subscriber(SubscriberOptions):
    """Handlers that share order and progress: one consumer group.

    Named after an app's label, it also configures that app's plain `@handler`s.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        declared.subscribers.append(self)

    @overload
    def handler(
        self, aggregate: str | None = None, **options: Unpack[HandlerOptions]
    ) -> Callable[[F], F]: ...

    @overload
    def handler(self, aggregate: F, **options: Unpack[HandlerOptions]) -> F: ...

    def handler(self, aggregate: Any = None, **options: Unpack[HandlerOptions]) -> Any:
        """Like the plain `@handler`, for this subscriber."""
        return _decorate(self.name, aggregate, options)


@overload
def handler(
    aggregate: str | None = None, **options: Unpack[HandlerOptions]
) -> Callable[[F], F]: ...


@overload
def handler(aggregate: F, **options: Unpack[HandlerOptions]) -> F: ...


def handler(aggregate: Any = None, **options: Unpack[HandlerOptions]) -> Any:
    """Makes a function, coroutine or Celery task a handler of its app's subscriber.

    The annotation of its argument selects the events. Without an aggregate, as `@handler` or
    `@handler(dedupe=True)`, it handles every aggregate that those events belong to. The function
    stays callable as before.
    """
    return _decorate(None, aggregate, options)


@dataclass(frozen=True)
class HandlerDeclaration:
    subscriber: str | None
    aggregate: str | None
    """None leaves it to the annotation."""
    target: Any
    options: HandlerOptions
    saga: type[Any] | None = None
    """The model whose steps `target` runs."""


@dataclass
class Declarations:
    subscribers: list[SubscriberOptions] = field(default_factory=list)
    handlers: list[HandlerDeclaration] = field(default_factory=list)


declared = Declarations()


def _decorate(subscriber: str | None, given: Any, options: HandlerOptions) -> Any:
    """`given` is an aggregate, None, or the function under a `@handler` with no parentheses."""
    # Not isinstance, which would make a shared task finalize the Celery app.
    kind = type(given)
    if given is None or (issubclass(kind, str) and given):
        return _decorator(subscriber, given, options)
    if (
        callable(given)
        and not issubclass(kind, type)
        and kind.__module__ not in ("typing", "types")
    ):
        return _decorator(subscriber, None, options)(given)
    raise ConfigurationError(
        "E120",
        f"@handler was given {given!r} in place of an aggregate type.",
        'Name the aggregate, as in @handler("order"), or write @handler alone. Events are chosen '
        "by the annotation of the function's argument.",
    )


def _decorator(
    subscriber: str | None, aggregate: str | None, options: HandlerOptions
) -> Callable[[F], F]:
    who = "@handler" if aggregate is None else f'@handler("{aggregate}")'
    check_options(who, options, HandlerOptions.__annotations__)

    def declare(target: F) -> F:
        if not callable(target):
            raise ConfigurationError(
                "E110",
                f"{who} was put on {target!r}, which cannot be called.",
                "Put it on a function, a coroutine function or a Celery task.",
            )
        # Touching a shared task here would finalize the Celery app in the middle of imports.
        declared.handlers.append(HandlerDeclaration(subscriber, aggregate, target, options))
        return target

    return declare
