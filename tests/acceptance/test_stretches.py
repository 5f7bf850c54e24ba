"""A quick handler's events run in stretches, and careless handlers spoil nothing there."""

import json

from tests.acceptance.site import cloud_event, in_sequence, interleaved

ORDERS, STEPS = 50, 100

# On a busy machine no handler is quick, so these count any as quick.
ALWAYS_QUICK = """
import functools
from eventbus.consumer import loop
from eventbus.tracing.context import current_run

loop.EngineLimits = functools.partial(loop.EngineLimits, least_stretch=1, stretch_retry_seconds=0)

def is_in_stretch():
    return bool(current_run.get().events)
"""


def install(site, kafka, handlers, **settings):
    kafka.create_topic(site.topic)
    site.install("", **settings)
    with (site.folder / "shop" / "handlers.py").open("a") as file:
        file.write(ALWAYS_QUICK + handlers)


def feed_until(site, consumer, condition):
    """Produces a step for every order at a time. Returns how many steps that took."""
    steps = 0

    def holds():
        nonlocal steps
        site.produce([(f"o-{order}", steps) for order in range(ORDERS)])
        steps += 1
        return condition()

    consumer.wait_until(holds)
    return steps


def test_an_event_that_hangs_or_fails_in_a_stretch_stops_only_its_aggregate(site, kafka):
    handlers = """
@handler("order", retry=RetryPolicy(attempts=1, detect_outages=False))
def work(event: Stepped):
    if event.order_id == "o-10" and is_in_stretch() and not is_open("end"):
        note("hangs", event)
        wait_for("end")
    if event.order_id == "o-20" and is_in_stretch():
        note("fails", event)
        raise ValueError("broken")
    note("done", event)
"""
    install(site, kafka, handlers)
    consumer = site.consume()
    steps = feed_until(site, consumer, lambda: site.seen("hangs"))
    ((_, hung_at),) = site.seen("hangs")

    def others():
        return {
            key: each for key, each in site.steps("done").items() if key not in ("o-10", "o-20")
        }

    expected = in_sequence(ORDERS, steps)
    consumer.wait_until(lambda: others() == {key: expected[key] for key in others()})
    assert (len(others()), site.steps("done").get("o-10", [])) == (48, list(range(hung_at)))

    site.open("end")
    consumer.wait_until(lambda: site.steps("done").get("o-10") == list(range(steps)))
    more = iter(range(steps, 10**6))
    consumer.wait_until(lambda: site.produce([("o-20", next(more))]) or site.seen("fails"))
    ((_, failed_at),) = site.seen("fails")
    last = next(more)
    consumer.wait_until(lambda: len(site.stored()) == last - failed_at)
    assert [state for _, _, state in site.stored()] == ["failed"] + ["held"] * (
        last - failed_at - 1
    )
    assert site.steps("done").get("o-20", []) == list(range(failed_at))


def test_an_event_published_in_a_stretch_names_its_cause(site, kafka):
    handlers = """
from eventbus import Event, publish

class Billed(Event, aggregate="invoice", key="order_id", name="invoice.billed"):
    order_id: str
    step: int

@handler("order")
def work(event: Stepped):
    if is_in_stretch() and event.order_id == "o-7":
        publish(Billed(order_id=event.order_id, step=event.step))

@handler("invoice")
def billed(envelope: Envelope[Billed]):
    note(f"caused-by-{envelope.causation_id}", envelope.event)
"""
    kafka.create_topic(f"{site.namespace}.invoice")
    install(site, kafka, handlers)
    feed_until(site, site.consume(), site.notes)
    first = site.notes()[0]
    assert first.label == f"caused-by-o-7-{first.step}"


def test_unwanted_events_are_committed_and_odd_ones_among_the_wanted_keep_their_order(site, kafka):
    handlers = """
@handler("order")
def work(event: Stepped):
    note("done", event)
    if is_in_stretch():
        note("in-stretch", event)
"""
    install(site, kafka, handlers)
    records = []
    for order_id, step in interleaved(ORDERS, STEPS):
        key, value, headers = cloud_event(order_id, step)
        if order_id == "o-3":
            value = json.dumps({"orderId": order_id, "step": str(step)}).encode()
        if step == 95:
            headers = [(name.upper(), each) for name, each in headers]
        records += [(key, value, headers), (key, value, dict(headers) | {"ce_type": b"other"})]
    site.produce_raw(records)

    site.run("consume", "--until-idle")
    site.run("consume", "--until-idle")

    assert site.steps("done") == in_sequence(ORDERS, STEPS)
    assert "o-3" in site.steps("in-stretch")
    assert (site.stored(), kafka.committed(site.group(), site.topic)) == ([], {0: len(records)})
