"""The queue in which one process's threads wait to write to SQLite."""

import threading

from eventbus.database import sqlite


def test_a_writer_that_gave_up_waiting_does_not_queue_behind_itself(monkeypatch):
    """Its first place would reach the front unused, and make the next writer give up in turn."""
    queue = sqlite._WriterQueue()
    # Two writers that never leave, as when another process holds the file.
    for _ in range(2):
        queue._waiting.append(ticket := sqlite._Ticket())
        ticket.thread = threading.Thread()
    monkeypatch.setattr(sqlite, "_LONGEST_TURN", 0.01)

    assert queue.enter() is not None
    assert queue.enter() is None


def test_urgent_writers_cannot_starve_the_others(monkeypatch):
    queue = sqlite._WriterQueue()
    monkeypatch.setattr(queue, "_wait_for_turn", lambda ticket: None)
    for urgent in [False] * 4 + [True] * 5:
        queue.enter(urgent=urgent).thread = threading.Thread()

    assert "".join("U" if each.is_urgent else "o" for each in queue._waiting) == "oUoUoUoUU"


def test_a_heartbeat_waits_only_for_the_writer_that_has_the_turn(monkeypatch):
    queue = sqlite._WriterQueue()
    monkeypatch.setattr(queue, "_wait_for_turn", lambda ticket: None)
    for urgent in [False, True] * 3:
        queue.enter(urgent=urgent).thread = threading.Thread()

    assert queue.enter(first=True) is queue._waiting[1]
