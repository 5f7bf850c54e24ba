"""eventbus on database://, through `manage.py consume`, with its default guarantees."""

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
from eventbus.brokers import broker_for  # noqa: E402
from eventbus.conf import get_connection  # noqa: E402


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


def ignore(event: Placed) -> None:
    pass


for number in range(JOB.get("subscribers", 1)):
    Subscriber(f"s{number}").handler("order")(ignore if number else handle)


def rewind() -> None:
    """To the last of the log's copies of the backlog."""
    admin, copies = broker_for(get_connection()).admin(), JOB["copies"]
    ranges = admin.offset_ranges(["order"], 30)
    offsets = {each: span.end // copies * (copies - 1) for each, span in ranges.items()}
    admin.set_offsets("bench.s0", offsets, 30)


queues.main(
    relay=lambda: call_command("eventbus", "relay", "--until-idle"),
    rewind=rewind,
    install=lambda: call_command("migrate"),
    publish_many=lambda orders: publish_many(map(event_of, orders)),
    publish=lambda order: publish(event_of(order)),
    work=lambda: execute_from_command_line(["manage.py", "consume"]),
)
