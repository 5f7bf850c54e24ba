"""Tests wait on conditions, never on sleeps."""

import time


def wait_until(condition, timeout=60, message=None, *, interval=0.02):
    """Return the first true value of `condition()`, or fail after `timeout` seconds.

    `message` says what was awaited. It may be a function, to describe the state at the end.
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        # Read first, so that the condition gets a last look after the deadline.
        expired = time.monotonic() >= deadline
        if value := condition():
            return value
        if expired:
            awaited = message() if callable(message) else message or "the condition is false"
            raise AssertionError(f"Gave up waiting after {timeout} s: {awaited}")
        time.sleep(interval)
