"""What the subjects on PostgreSQL share: a Django project, a publisher and a command line."""

import itertools
import sys
import time
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import django
from django.conf import settings
from django.db import transaction

from benchmarks.subjects.work import FAULTS, JOB, Order, made_up, tally

_CHUNK = 5000


def configure(**options: Any) -> None:
    url = urlsplit(JOB["database"])
    database = {
        "ENGINE": "django.db.backends.postgresql",
        "NAME": url.path.lstrip("/"),
        "USER": url.username,
        "PASSWORD": url.password or "",
        "HOST": url.hostname,
        "PORT": url.port,
        "CONN_MAX_AGE": None,
    }
    settings.configure(DATABASES={"default": database}, SECRET_KEY="for benchmarks", **options)
    django.setup()


def handle(order: Any) -> None:
    """For a queue that keeps no order. A timed run also notes when the handler began."""
    if JOB.get("timed"):
        tally[FAULTS + 1 + order.step * FAULTS + order.number] = time.monotonic_ns()
    tally[order.number] += 1


def main(
    *,
    publish_many: Callable[[list[Order]], object],
    publish: Callable[[Order], object],
    **actions: Callable[[], object],
) -> None:
    """Does what the command line names. Every subject has the actions "install" and "work"."""
    match sys.argv[1]:
        case "fill":
            for first in range(0, JOB["events"], _CHUNK):
                counts = range(first, min(first + _CHUNK, JOB["events"]))
                publish_many([made_up(count) for count in counts])
        case "publish":
            _publish(publish)
        case name:
            actions[name]()


def _publish(publish: Callable[[Order], object]) -> None:
    """One event a transaction: for ever and at full speed, unless the run is timed."""
    timed = JOB.get("timed", 0)
    for count in range(timed) if timed else itertools.count():
        with transaction.atomic():
            publish(made_up(count))
            if timed:
                tally[FAULTS + 1 + timed + count] = time.monotonic_ns()
        tally[-1] += 1
        if timed:
            time.sleep(0.02)
