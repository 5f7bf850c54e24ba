"""The clock that proofs of ownership are measured by."""

import functools
import time
from collections.abc import Callable

TRUSTED_SHARE = 0.6
"""How much of a broker's timeout an owner relies on. The rest is for handing its lanes over."""

uptime: Callable[[], float] = functools.partial(
    time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
)
"""Seconds that never go back. Unlike `time.monotonic()`, they count while the machine sleeps."""
