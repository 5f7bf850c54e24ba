"""Flow control under the `bus` fixture, whose clock ends the waits."""

import logging
from datetime import timedelta

import pytest
from django.contrib.auth.models import Group

from eventbus import Defer, Envelope, Event, Rate, RetryPolicy, Subscriber

SECOND = timedelta(seconds=1)


class Poured(Event, aggregate="cup", key="cup", name="cup.poured"):
    cup: str = "c-1"
    number: int = 0


@pytest.fixture
def on(only_own_declarations, settings, request):
    settings.EVENTBUS = {"default": {**settings.EVENTBUS["default"], "TENANT_HEADER": "tenant"}}
    request.getfixturevalue("bus")
    return Subscriber("cups").handler


@pytest.fixture(params=["function", "coroutine", "task"])
def declare(request, on, celery_app):
    """Declares `body` as each kind of handler."""

    def run(body, annotation=Poured, **options):
        def function(event):
            body(event)

        async def coroutine(event):
            body(event)

        target = coroutine if request.param == "coroutine" else function
        target.__annotations__ = {"event": annotation}
        if request.param == "task":
            target = celery_app.task(autoretry_for=(Exception,), max_retries=0)(target)
        on("cup", **options)(target)

    return run


def test_a_batch_waits_for_the_clock(declare, bus):
    sizes = []
    declare(lambda events: sizes.append(len(events)), list[Poured], batch=3, wait=2)
    for number in range(5):
        bus.deliver(Poured(cup=str(number)))
    bus.advance(SECOND)
    assert sizes == [3]
    bus.advance(SECOND)
    assert sizes == [3, 2]


def test_a_debounced_handler_gets_the_newest_event(declare, bus):
    seen = []
    declare(lambda event: seen.append(event.number), debounce=5)
    for number in range(3):
        bus.deliver(Poured(number=number))
        bus.advance(4 * SECOND)
    assert seen == []
    bus.advance(SECOND)
    assert seen == [2]


@pytest.mark.parametrize("shared", [False, True])
def test_each_tenant_keeps_to_its_rate(declare, bus, shared):
    seen = []
    rate = Rate("1/m", per="tenant", shared=shared)
    declare(lambda envelope: seen.append(envelope.tenant), Envelope[Poured], rate=rate)
    for tenant in "aab":
        bus.deliver(Poured(cup=tenant), headers={"tenant": tenant})
    bus.advance(59 * SECOND)
    assert seen == ["a", "b"]
    bus.advance(SECOND)
    assert seen == ["a", "b", "a"]


def test_defer_is_not_raised_in_the_test_and_keeps_the_order(declare, bus, caplog):
    calls = []

    def body(envelope):
        calls.append((envelope.event.number, envelope.attempt))
        if len(calls) <= 3:
            raise Defer(30)

    declare(body, Envelope[Poured], retry=RetryPolicy(attempts=1))
    bus.deliver(Poured(number=1), Poured(number=2))
    bus.advance(89 * SECOND)
    assert calls == [(1, 1)] * 3
    bus.advance(SECOND)
    assert (calls[3:], bus.dead_letters) == ([(1, 1), (2, 1)], [])
    assert [each for each in caplog.records if each.levelno >= logging.WARNING] == []


def test_defer_rolls_back_a_deduplicated_handler_which_then_runs_again(on, bus):
    closed = [True]

    @on("cup", dedupe=True)
    def work(event: Poured):
        Group.objects.create(name="once")
        if closed:
            raise Defer(1)

    bus.deliver(Poured())
    assert Group.objects.count() == 0
    closed.clear()
    bus.advance(SECOND)
    assert Group.objects.count() == 1


def test_a_batch_has_one_tenant(on, bus):
    batches = []

    @on("cup", batch=10, wait=1)
    def export(envelopes: list[Envelope[Poured]]):
        batches.append([each.tenant for each in envelopes])

    for number, tenant in enumerate(["a", "b", "", "a"]):
        bus.deliver(Poured(cup=str(number)), headers={"tenant": tenant})
    bus.advance(SECOND)
    assert batches == [["a", "a"], ["b"], [None]]


def test_one_tenant_s_event_does_not_supersede_another_s_with_the_same_id(on, bus):
    seen = []

    @on("cup", debounce=1)
    def reindex(envelope: Envelope[Poured]):
        seen.append((envelope.tenant, envelope.event.number))

    for number, tenant in enumerate("aabb"):
        bus.deliver(Poured(number=number), headers={"tenant": tenant})
    bus.advance(SECOND)
    assert seen == [("a", 1), ("b", 3)]


@pytest.mark.parametrize("batch", [None, 10])
def test_a_duplicate_supersedes_no_new_event_and_a_superseded_one_never_runs_late(on, bus, batch):
    seen = []

    def reindex(event):
        seen.append((event[0] if batch else event).number)

    reindex.__annotations__ = {"event": list[Poured] if batch else Poured}
    on("cup", debounce=1, dedupe=True, batch=batch)(reindex)
    attributes = {"ce_specversion": "1.0", "ce_source": "/bar", "ce_type": "cup.poured"}
    for numbers in [(1, 2), (3, 4, 2), (1,), (3, 4)]:
        for number in numbers:
            headers = {**attributes, "ce_id": str(number)}
            bus.deliver_record("cup", f'{{"number": {number}}}', key="c-1", headers=headers)
        bus.advance(SECOND)
    assert seen == [2, 4]
