"""When a failed delivery is tried again."""

import math
from dataclasses import dataclass
from random import Random


class GiveUp(Exception):
    """Raised by a handler to skip its remaining attempts: `raise GiveUp("Card declined.")`.

    The event fails for good, and the handler's `on_failure` says what follows.
    """


class RetryAfter(Exception):
    """Raised by a handler to set the wait before its next attempt. It uses up an attempt.

    Args:
        seconds: The wait, in place of the one that the `RetryPolicy` would choose.
    """

    def __init__(self, seconds: float) -> None:
        if not _is_duration(seconds):
            raise ValueError(
                f"RetryAfter takes a number of seconds, zero or more, not {seconds!r}."
            )
        super().__init__(seconds)
        self.seconds = seconds


class Defer(Exception):
    """Raised by a handler to be called again later with the same event.

    It is not a failure: it uses no attempt, and the aggregate's later events wait behind it.

    Args:
        seconds: The wait. A restart or a rebalance can bring the event back sooner.
    """

    def __init__(self, seconds: float) -> None:
        if not _is_duration(seconds):
            raise ValueError(f"Defer takes a number of seconds, zero or more, not {seconds!r}.")
        super().__init__(seconds)
        self.seconds = seconds


@dataclass(frozen=True, kw_only=True)
class RetryPolicy:
    """How often a failing handler is tried, and how long it waits between attempts.

    The default gives up after about four minutes.

    ```python
    @handler("order", retry=RetryPolicy(attempts=5, on=(ConnectionError, TimeoutError)))
    def charge(event: OrderPlaced) -> None: ...
    ```

    Args:
        attempts: How many calls there are in all, the first included.
        delay: Seconds before the second attempt. Each wait is twice the last, less up to a fifth at
            random.
        max_delay: The longest wait, in seconds.
        on: The exceptions that are retried. Any other fails for good at once.
        detect_outages: Takes failures that hit every aggregate alike for a dependency's outage,
            during which no attempts are used.
    """

    attempts: int = 10
    delay: float = 1
    max_delay: float = 60
    on: type[BaseException] | tuple[type[BaseException], ...] = BaseException
    detect_outages: bool = True

    def __post_init__(self) -> None:
        if not isinstance(self.attempts, int) or self.attempts < 1:
            raise ValueError(
                f"RetryPolicy(attempts={self.attempts!r}) must be 1 or more: the first try counts."
            )
        for name in ("delay", "max_delay"):
            if not _is_duration(value := getattr(self, name)):
                raise ValueError(f"RetryPolicy({name}={value!r}) must be seconds, zero or more.")
        kinds = tuple(self.on) if isinstance(self.on, tuple | list) else (self.on,)
        if not all(isinstance(kind, type) and issubclass(kind, BaseException) for kind in kinds):
            raise ValueError(
                f"RetryPolicy(on={self.on!r}) must be an exception class, or a tuple of them."
            )
        object.__setattr__(self, "on", kinds)


def backoff(failures: int, first: float, longest: float) -> float:
    """The wait after so many failures in a row: `first`, doubled each time up to `longest`."""
    return min(first * 2.0 ** min(failures - 1, 64), longest)


def retry_delay(policy: RetryPolicy, failures: int, random: Random) -> float:
    """`backoff` by the policy, less up to a fifth, so that retries do not come all at once."""
    return backoff(failures, policy.delay, policy.max_delay) * random.uniform(0.8, 1.0)


def _is_duration(value: object) -> bool:
    return isinstance(value, int | float) and 0 <= value < math.inf
