"""The saga that a job asks for. Importing this makes it a subscriber."""

from datetime import timedelta

from django.db import models

from benchmarks.subjects.django_site.handlers import OrderEvent
from benchmarks.subjects.work import JOB, noop
from eventbus.sagas import Saga, on, on_timeout

TIMEOUT = timedelta(hours=1) if JOB.get("timeouts") else None


class Checkout(Saga):
    states = ("paying", "shipping")
    total = models.IntegerField(default=0)

    @on(OrderEvent, starts=True)
    def step(self, event: OrderEvent) -> None:
        self.total += event.total
        self.goto("shipping" if self.state == "paying" else "paying", timeout=TIMEOUT)
        noop(event)

    @on_timeout(states)
    def late(self) -> None:
        self.finish()
