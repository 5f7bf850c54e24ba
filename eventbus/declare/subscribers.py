"""`Subscriber` and `@handler`. They only record declarations, which `registry.py` resolves."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeVar, Unpack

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

    def handler(self, aggregate: str, **options: Unpack[HandlerOptions]) -> Callable[[F], F]:
        """Like the plain `@handler`, for this subscriber."""
        return _decorator(self.name, aggregate, options)


def handler(aggregate: str, **options: Unpack[HandlerOptions]) -> Callable[[F], F]:
    """Makes a function, coroutine or Celery task a handler of its app's subscriber.

    The annotation of its argument selects the events. It stays callable as before.
    """
    return _decorator(None, aggregate, options)


@dataclass(frozen=True)
class HandlerDeclaration:
    subscriber: str | None
    aggregate: str
    target: Any
    options: HandlerOptions
    saga: type[Any] | None = None
    """The model whose steps `target` runs."""


@dataclass
class Declarations:
    subscribers: list[SubscriberOptions] = field(default_factory=list)
    handlers: list[HandlerDeclaration] = field(default_factory=list)


declared = Declarations()


def _decorator(subscriber: str | None, aggregate: str, options: HandlerOptions) -> Callable[[F], F]:
    if not (isinstance(aggregate, str) and aggregate):
        raise ConfigurationError(
            "E120",
            f"@handler was given {aggregate!r} in place of an aggregate type.",
            'Name the aggregate, as in @handler("order").',
        )
    check_options(f'@handler("{aggregate}")', options, HandlerOptions.__annotations__)

    def declare(target: F) -> F:
        if not callable(target):
            raise ConfigurationError(
                "E110",
                f'@handler("{aggregate}") was put on {target!r}, which cannot be called.',
                "Put it on a function, a coroutine function or a Celery task.",
            )
        # Touching a shared task here would finalize the Celery app in the middle of imports.
        declared.handlers.append(HandlerDeclaration(subscriber, aggregate, target, options))
        return target

    return declare
