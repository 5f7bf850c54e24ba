"""Whatever order a checkout's events come in across topics, and however often, it ends the same."""

import itertools
import random
from collections import Counter

import pytest

from eventbus import publish
from eventbus.formats.payloads import encode_event
from eventbus.models import SagaHistoryEntry
from eventbus.sagas import on
from tests.sagas.conftest import (
    Asked,
    ChargeEvent,
    CheckoutSteps,
    Noted,
    Placed,
    Sent,
    Settled,
    Taken,
    kept,
    saga,
)


class Refunded(ChargeEvent, name="charge.refunded"):
    pass


class Lost(Sent, name="parcel.lost"):
    pass


class _Steps(CheckoutSteps):
    states = ("paying", "settling", "shipping", "refunding", "done", "cancelled")

    def paid(self, event: Taken) -> None:
        self.goto("settling")

    @on(Settled, state="settling", key="sale")
    def settled(self, event: Settled) -> None:
        publish(Asked(sale=self.key, what="ship"))
        self.goto("shipping")

    def sent(self, event: Sent) -> None:
        if isinstance(event, Lost):
            publish(Asked(sale=self.key, what="refund"))
            self.goto("refunding")
        else:
            self.finish("done")

    @on(Refunded, state="refunding", key="sale")
    def refunded(self, event: Refunded) -> None:
        self.finish("cancelled")

    @on(Noted, state=states)
    def noted(self, event: Noted) -> None:
        self.total += 1


# Each topic's events in order, then the final state, the total and the effects.
STORIES = [
    ([[Placed, Noted], [Taken, Settled], [Sent]], ("done", 43, ["pay", "ship"])),
    ([[Placed], [Taken, Settled, Refunded], [Lost]], ("cancelled", 42, ["pay", "ship", "refund"])),
]


def interleavings(topics):
    turns = [number for number, topic in enumerate(topics) for _ in topic]
    for order in sorted(set(itertools.permutations(turns))):
        queues = list(map(iter, topics))
        yield [next(queues[number]) for number in order]


def with_duplicates(events, dice):
    """Each event comes again, at some later time, with a chance of a third."""
    events = list(events)
    for event in [each for each in events if dice.random() < 1 / 3]:
        events.insert(dice.randint(events.index(event) + 1, len(events)), event)
    return events


def deliver(bus, cls, sale):
    wire = cls.__wire__
    event = cls(**{wire.key: f"{wire.aggregate}-{sale}", "sale": sale})
    attributes = {"specversion": "1.0", "source": "/", "type": wire.name}
    attributes["id"] = f"{wire.name}-{sale}"
    headers = {f"ce_{name}": value for name, value in attributes.items()}
    bus.deliver_record(
        wire.aggregate, encode_event(event), key=getattr(event, wire.key), headers=headers
    )


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
def test_every_interleaving_with_duplicates_ends_alike_with_each_effect_once(own_sagas, bus, seed):
    checkout, dice, expected, steps, waiting = saga(_Steps), random.Random(seed), {}, {}, {}
    for topics, ending in STORIES:
        for events in interleavings(topics):
            sale = f"s-{len(expected)}"
            expected[sale], steps[sale] = ending, len(events)
            waiting[sale] = with_duplicates(events, dice)
    assert len(expected) == 30 + 20

    while waiting:
        sale = dice.choice(list(waiting))
        deliver(bus, waiting[sale].pop(0), sale)
        if not waiting[sale]:
            del waiting[sale]

    found = {
        row.key: (row.state, row.total, [e.what for e in bus.published if e.sale == row.key])
        for row in checkout.objects.filter(state_is_final=True)
    }
    assert found == expected
    assert Counter(SagaHistoryEntry.objects.values_list("key", flat=True)) == steps
    assert (kept(), bus.scheduled) == ([], [])
