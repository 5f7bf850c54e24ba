"""What the handlers of a `Site` import: events, and ways to tell the test and to wait for it."""

import os
from pathlib import Path

from eventbus import Event
from tests.waiting import wait_until

FOLDER = Path(os.environ["SITE_FOLDER"])
_journal = os.open(FOLDER / "journal", os.O_WRONLY | os.O_APPEND | os.O_CREAT)


class OrderEvent(Event, aggregate="order", key="order_id"):
    order_id: str
    step: int


class Stepped(OrderEvent, name="order.stepped"):
    pass


def note(label, *events):
    """One append, so it survives kill -9 and the journal's order is the order of the calls."""
    lines = (f"{label} {event.order_id} {event.step} {os.getpid()}\n" for event in events)
    os.write(_journal, "".join(lines).encode())


def is_open(gate):
    return (FOLDER / f"gate-{gate}").exists()


def wait_for(gate):
    wait_until(lambda: is_open(gate), timeout=600)
