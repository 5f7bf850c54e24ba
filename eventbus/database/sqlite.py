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


_lines: dict[str, _WriterQueue] = {}


def has_one_writer(using: str) -> bool:
    return connections[using].vendor == "sqlite"


def serialize_sqlite_write(
    using: str, action: Callable[..., T], *arguments: Any, urgent: bool = False
) -> T:
    """On SQLite, this process's callers run in order of arrival; an `urgent` one goes next."""
    if not has_one_writer(using):
        return action(*arguments)
    line, ticket = _lines.setdefault(using, _WriterQueue()), object()
    with line.moved:
        line.waiting.insert(1 if urgent else len(line.waiting), ticket)
        while line.waiting[0] is not ticket and line.moved.wait(_LONGEST_TURN):
            pass
    try:
        return action(*arguments)
    finally:
        with line.moved:
            had_turn = line.waiting[0] is ticket
            line.waiting.remove(ticket)
            if had_turn:
                line.moved.notify_all()
