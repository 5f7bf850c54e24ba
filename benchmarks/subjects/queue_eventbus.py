"""eventbus on database://, through `manage.py consume`, with its default settings and guarantees."""

import time

import msgspec
from django.core.management import call_command, execute_from_command_line

from benchmarks.subjects import queues
from benchmarks.subjects.work import FAULTS, JOB, Order, noop, tally
from eventbus import Event, Subscriber

queues.configure(
    INSTALLED_APPS=["eventbus"], EVENTBUS={"default": {"URL": "database://", "SERVICE": "bench"}}
)

from eventbus import publish, publish_many  # noqa: E402


class Placed(Event, aggregate="order", key="order_id", name="order.placed"):
    order_id: str
    number: int
    step: int
    total: int
    currency: str
    note: str
    sent: int = 0


def event_of(order: Order) -> Placed:
    return Placed(**msgspec.structs.asdict(order))


def handle(event: Placed) -> None:
    if JOB.get("timed"):
        tally[FAULTS + 1 + event.step * FAULTS + event.number] = time.monotonic_ns()
    noop(event)


for number in range(JOB.get("subscribers", 1)):
    Subscriber(f"s{number}").handler("order")(handle)

queues.main(
    install=lambda: call_command("migrate"),
    publish_many=lambda orders: publish_many(map(event_of, orders)),
    publish=lambda order: publish(event_of(order)),
    work=lambda: execute_from_command_line(["manage.py", "consume"]),
)
