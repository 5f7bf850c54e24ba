"""Keeps one test's handlers from the others."""

import contextlib

from eventbus.declare.subscribers import declared


@contextlib.contextmanager
def isolated_declarations():
    """Hides the handlers and subscribers declared so far, and forgets those declared inside."""
    saved = declared.subscribers, declared.handlers
    declared.subscribers, declared.handlers = [], []
    try:
        yield
    finally:
        declared.subscribers, declared.handlers = saved
