"""`Subscriber` and `@handler`. They only record declarations, which `registry.py` resolves."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from datetime import datetime
from typing import Any, Literal, TypeVar, Unpack, overload

from eventbus.core.retry import RetryPolicy
from eventbus.core.work import OnFailure, Ordering
from eventbus.declare.errors import ConfigurationError
from eventbus.declare.options import NAME, HandlerOptions, UnsetConcurrency, check_options

F = TypeVar("F", bound=Callable[..., Any])

_UNSET = UnsetConcurrency(16)


@dataclass(frozen=True)
class SubscriberOptions:
    name: str
    _: KW_ONLY
    concurrency: int = _UNSET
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


def shares_threads(subscriber: SubscriberOptions) -> bool:
    return isinstance(subscriber.concurrency, UnsetConcurrency)


class Subscriber(SubscriberOptions):
    """A set of handlers that share order and progress: one consumer group.

    Each app's plain `@handler`s already form a subscriber. Declare one to give some handlers a lag
    of their own. One that is named after an app's label configures that app's plain handlers.

    ```python
    search = Subscriber("search", start="latest", concurrency=4)


    @search.handler("order", batch=500)
    def index(events: list[OrderEvent]) -> None: ...
    ```

    Args:
        name: Its name in commands, the console and the inbox.
        concurrency: How many threads of its own run its plain functions. Left unset, it shares
            the process's `THREADS` with other subscribers. `consume --concurrency` overrides it.
        async_concurrency: How many of its coroutines may run at once in a process.
        celery_concurrency: How many of its Celery tasks a process may have queued or running.
        ordering: What runs in sequence: each `"key"`, each whole `"partition"`, or `"none"`.
        start: Where it begins a topic that is new to it: `"earliest"`, `"latest"` or an aware
            datetime. A partition that is added later is read from its beginning.
        max_pending: How many unfinished records it keeps in memory for each partition. At that
            number, only that partition stops fetching.
        max_pending_bytes: The same bound, on the size of those records' keys and values.
        group: The consumer group, by default `<SERVICE>.<name>`. Name an existing one to take over
            its offsets.
        connection: An alias in the `EVENTBUS` setting.
        retry: The default for its handlers' `retry`.
        on_failure: The default for its handlers' `on_failure`.
        dedupe: The default for its handlers' `dedupe`.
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
        """Makes a function, coroutine or Celery task a handler of this subscriber.

        Args:
            aggregate: The aggregate type, such as `"order"`. By default the annotation tells it.
            **options: Those of the plain `@handler`.
        """
        return _decorate(self.name, aggregate, options)


@overload
def handler(
    aggregate: str | None = None, **options: Unpack[HandlerOptions]
) -> Callable[[F], F]: ...


@overload
def handler(aggregate: F, **options: Unpack[HandlerOptions]) -> F: ...


def handler(aggregate: Any = None, **options: Unpack[HandlerOptions]) -> Any:
    """Makes a function, coroutine or Celery task a handler of its app's subscriber.

    The annotation of its one argument selects what it gets: an event class or a union of them,
    `Envelope[...]`, `Record`, or with `batch=` a list of those. The function stays callable.

    ```python
    @handler("order", dedupe=True)
    def open_invoice(event: OrderPlaced) -> None:
        Invoice.objects.create(order_id=event.order_id, total=event.total)
    ```

    Args:
        aggregate: The aggregate type, such as `"order"`. Without it, as in a bare `@handler`, it
            takes every aggregate that the annotation's events belong to.
        **options: The keywords below.

    Keyword Args:
        retry (RetryPolicy): When a failed call is tried again. By default, the subscriber's policy.
        on_failure (str): What follows the last attempt. `"hold"`, the default, stores a dead letter
            and holds the aggregate's later events behind it. `"skip"` stores one and goes on.
            `"stop"` leaves the event in the log, and ends the consumer.
        dedupe (bool): Runs it in one transaction with an inbox row, so that its writes to the
            connection's `DATABASE` happen once even if the event comes again. Not for coroutines.
        batch (int): Gives it a list of up to so many events.
        wait (float): Seconds for which a batch waits to fill. By default it takes what is ready.
        debounce (float): Seconds of quiet, after which only an aggregate's newest event runs.
        rate (Rate | str): The most events that it is given: `"100/s"` in each process, or a `Rate`.
        timeout (float): Seconds for one attempt. A coroutine or a Celery task is then stopped. A
            plain function cannot be, so another thread takes its place while its aggregate waits.
        name (str): Its name in dead letters, the inbox and metrics. By default, its module and
            function.
        renamed_from (str | Sequence[str]): Its former name, or several, oldest first. Its dead
            letters, inbox rows and idempotency keys then follow it.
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
