"""Validates the options of handlers and subscribers, at the line that declares them."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from datetime import datetime
from typing import Any, TypedDict, get_args

from eventbus.core.retry import RetryPolicy
from eventbus.core.work import OnFailure, Ordering, RateScope
from eventbus.declare.errors import ConfigurationError, suggest

NAME = re.compile(r"[A-Za-z0-9._-]{1,200}")
"""What Kafka allows in a topic, kept short enough to take a prefix."""

_RATE = re.compile(r"(\d{1,15}(?:\.\d+)?)/([smh])")
_SECONDS = {"s": 1, "m": 60, "h": 3600}


@dataclass(frozen=True)
class Rate:
    """How many events a handler may be given, evenly paced. Retries count too.

    ```python
    @handler("order", rate=Rate("10/s", per="tenant", shared=True))
    def call_webhook(event: OrderEvent) -> None: ...
    ```

    Args:
        limit: A count for a second, a minute or an hour: `"100/s"`, `"30/m"` or `"500/h"`.
        per: Gives that much to each `"tenant"` or each `"aggregate"`, and not to the whole handler.
        shared: Counts all processes together, through the database, and not each by itself.
    """

    limit: str
    _: KW_ONLY
    per: RateScope | None = None
    shared: bool = False

    def __post_init__(self) -> None:
        check_options("Rate", vars(self), vars(self))


class UnsetConcurrency(int):
    """The default of `concurrency`, with which a subscriber shares the process's threads.

    It is a number and not None, because programs may compute with `Subscriber.concurrency`.
    """


class HandlerOptions(TypedDict, total=False):
    retry: RetryPolicy
    on_failure: OnFailure
    dedupe: bool
    batch: int | None
    timeout: float | None
    rate: Rate | str | None
    wait: float | None
    debounce: float | None
    name: str
    renamed_from: str | Sequence[str]


def parse_rate(rate: object) -> float | None:
    match = _RATE.fullmatch(rate) if isinstance(rate, str) else None
    return float(match[1]) / _SECONDS[match[2]] if match else None


_Rule = tuple[Callable[[Any], object], str]


def _one_of(choices: Any) -> _Rule:
    return (lambda v: v in get_args(choices), " or ".join(f'"{c}"' for c in get_args(choices)))


def _text(longest: int) -> _Rule:
    return (
        lambda v: isinstance(v, str) and 0 < len(v) <= longest and v.isprintable(),
        f"text of up to {longest} characters",
    )


def _optional(rule: _Rule) -> _Rule:
    return (lambda v: v is None or rule[0](v), rule[1])


_COUNT: _Rule = (lambda v: type(v) is int and v > 0, "a whole number above zero")
_DURATION: _Rule = (lambda v: type(v) in (int, float) and 0 < v < math.inf, "seconds, above zero")
_FLAG: _Rule = (lambda v: isinstance(v, bool), "True or False")
_LIMIT: _Rule = (parse_rate, 'a count and a unit, such as "100/s", "30/m" or "500/h"')
_NAME = _text(200)
_RULES: dict[str, _Rule] = {
    "retry": (lambda v: isinstance(v, RetryPolicy), "a RetryPolicy(attempts=...)"),
    "on_failure": _one_of(OnFailure),
    "dedupe": _FLAG,
    "batch": _optional(_COUNT),
    "timeout": _optional(_DURATION),
    "rate": _optional((lambda v: isinstance(v, Rate) or parse_rate(v), f"{_LIMIT[1]}, or a Rate")),
    "limit": _LIMIT,
    "per": _optional(_one_of(RateScope)),
    "shared": _FLAG,
    "wait": _optional(_DURATION),
    "debounce": _optional(_DURATION),
    "name": _NAME,
    "renamed_from": (
        lambda v: all(map(_NAME[0], v if isinstance(v, list | tuple) else [v])),
        "the handler's former name, or a list of them, oldest first",
    ),
    "concurrency": (lambda v: isinstance(v, UnsetConcurrency) or _COUNT[0](v), _COUNT[1]),
    "async_concurrency": _COUNT,
    "celery_concurrency": _COUNT,
    "max_pending": _COUNT,
    "max_pending_bytes": _COUNT,
    "ordering": _one_of(Ordering),
    "start": (
        lambda v: v in ("earliest", "latest") or (isinstance(v, datetime) and v.tzinfo),
        '"earliest", "latest" or a datetime with a time zone',
    ),
    "group": _optional(_text(255)),
    "connection": _text(200),
}


def check_options(who: str, options: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for option, value in options.items():
        if option not in known:
            raise ConfigurationError(
                "E120", f'{who} has no option "{option}".', suggest(option, known)
            )
        accepts, expected = _RULES[option]
        if not accepts(value):
            raise ConfigurationError(
                "E120", f"{who} was given {option}={value!r}.", f"Give it {expected}."
            )
