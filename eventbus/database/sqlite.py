"""SQLite admits one writer, and its waiters poll, so a busy thread can starve all the others."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from django.db import connections

T = TypeVar("T")

_LONGEST_TURN = 5.0
"""Seconds after which the others stop waiting for a turn, and meet the database's own timeout."""


class _WriterQueue:
    def __init__(self) -> None:
        self.waiting: deque[object] = deque()
        """The first has the turn."""
        self.moved = threading.Condition()


_queues: dict[str, _WriterQueue] = {}


def has_one_writer(using: str) -> bool:
    return connections[using].vendor == "sqlite"


def serialize_sqlite_write(
    using: str, action: Callable[..., T], *arguments: Any, urgent: bool = False
) -> T:
    """On SQLite, this process's callers run in order of arrival; an `urgent` one goes next."""
    if not has_one_writer(using):
        return action(*arguments)
    writers, ticket = _queues.setdefault(using, _WriterQueue()), object()
    with writers.moved:
        writers.waiting.insert(1 if urgent else len(writers.waiting), ticket)
        while writers.waiting[0] is not ticket and writers.moved.wait(_LONGEST_TURN):
            pass
    try:
        return action(*arguments)
    finally:
        with writers.moved:
            had_turn = writers.waiting[0] is ticket
            writers.waiting.remove(ticket)
            if had_turn:
                writers.moved.notify_all()
