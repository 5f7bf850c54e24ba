"""Stamps deliveries with the duration of their call, for the journal.

An `Outcome` has only the time of its whole run, which may be of many calls.
"""

import time
from concurrent.futures import Future
from typing import Any

from eventbus.tracing.context import Call, Unit, members


def stamp(unit: Unit, seconds: float) -> None:
    for delivery in members(unit):
        delivery.seconds = seconds


def timed(call: Call, *, is_async: bool) -> Call:
    """A call that returns a future ends when the future does."""

    def timed_call(unit: Unit) -> Any:
        began = time.monotonic()
        try:
            result = call(unit)
        finally:
            stamp(unit, time.monotonic() - began)
        if isinstance(result, Future):
            result.add_done_callback(lambda _: stamp(unit, time.monotonic() - began))
        return result

    async def timed_await(unit: Unit) -> None:
        began = time.monotonic()
        try:
            await call(unit)
        finally:
            stamp(unit, time.monotonic() - began)

    return timed_await if is_async else timed_call
