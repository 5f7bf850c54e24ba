"""The handler that the job asks for, with eventbus's default guarantees."""

import time
import types
from importlib import import_module
from typing import Any

import msgspec
from celery import shared_task

from benchmarks.subjects import work
from benchmarks.subjects.django_site.models import Invoice
from benchmarks.subjects.work import JOB, noop
from eventbus import Event, Rate, Subscriber


class OrderEvent(Event, aggregate="order", key="order_id"):
    order_id: str
    number: int
    step: int
    total: int
    currency: str
    note: str
    sent: int = 0


KINDS = [types.new_class(f"Kind{n}", (OrderEvent,), {"name": f"order.kind{n}"}) for n in range(10)]


def noop_batch(events: list[OrderEvent]) -> None:
    for event in events:
        noop(event)


def insert(event: OrderEvent) -> None:
    Invoice.objects.create(order_id=event.order_id, total=event.total)
    noop(event)


def insert_slowly(event: OrderEvent) -> None:
    Invoice.objects.create(order_id=event.order_id, total=event.total)
    time.sleep(0.05)
    work.unordered(event)


def insert_batch(events: list[OrderEvent]) -> None:
    Invoice.objects.bulk_create(Invoice(order_id=e.order_id, total=e.total) for e in events)
    noop_batch(events)


@shared_task
def task(event: OrderEvent) -> None:
    noop(event)


@shared_task
def task_batch(events: list[OrderEvent]) -> None:
    noop_batch(events)


@shared_task
def untracked(events: list[dict[str, Any]]) -> None:
    for event in msgspec.convert(events, list[work.Order]):
        work.unordered(event)


def annotated(function: Any, kind: type) -> Any:
    """A copy of one of the shared functions, for `kind`: a wrapper would cost a call."""
    copy = types.FunctionType(function.__code__, function.__globals__)
    copy.__annotations__ = {"event": kind}
    return copy


def wanted_kinds() -> list[type]:
    if JOB["work"] == "one_in_ten":
        return KINDS[:1]
    return KINDS if JOB.get("handler_each_kind") else [OrderEvent]


if JOB["work"] == "saga":
    import_module("benchmarks.subjects.django_site.sagas")

for number in range(JOB.get("subscribers", 1)):
    options = {name: JOB[name] for name in ("concurrency",) if name in JOB}
    subscriber = Subscriber(f"s{number}", **options)
    for kind in wanted_kinds():
        shared = getattr(work, JOB["work"], None)
        declare = subscriber.handler(
            "order",
            name=kind.__name__,
            batch=JOB.get("batch"),
            dedupe=JOB.get("dedupe", False),
            rate=Rate(JOB["shared_rate"], shared=True) if "shared_rate" in JOB else None,
        )
        declare(annotated(shared, kind) if shared else globals()[JOB["work"]])
