"""One Celery handler of two aggregates, with real Kafka, Redis, database and worker."""

import pytest

from tests.acceptance.site import in_sequence, interleaved

SPANNING = """
    from eventbus import Event

    class Moved(Event, aggregate="parcel", key="order_id", name=Stepped.__wire__.name):
        order_id: str
        step: int

    @handler(dedupe=True)
    @shared_task
    def audit(envelope: Envelope[Stepped | Moved]):
        event = envelope.event
        if isinstance(event, Moved) and event.step == 1 and not is_open("mended"):
            raise GiveUp("Not yet.")
        note(f"{envelope.aggregate_type}-{type(event).__name__}", event)
"""


@pytest.mark.slow
def test_it_keeps_each_aggregate_in_order_through_a_replay_and_a_rerun(site, kafka):
    site.install(SPANNING)
    for aggregate in ("order", "parcel"):
        site.topic = f"{site.namespace}.{aggregate}"
        kafka.create_topic(site.topic, partitions=2)
        site.produce(interleaved(3, 3))
    site.worker()
    consumer = site.consume()
    consumer.wait_for_line("shop.handlers.audit", count=2)
    consumer.wait_until(lambda: len(site.notes()) == 12 and len(site.stored()) == 6, 120)
    assert site.steps("order-Stepped") == in_sequence(3, 3)
    assert site.steps("parcel-Moved") == in_sequence(3, 1)

    site.open("mended")
    site.run("eventbus", "dead-letters", "replay", "--all")
    consumer.wait_until(lambda: len(site.notes()) == 18, 120)
    assert site.steps("parcel-Moved") == in_sequence(3, 3)

    site.run("eventbus", "rerun", "audit", "--key", "o-1", "--yes")
    consumer.wait_until(lambda: len(site.notes()) == 24, 120)
    for label in ("order-Stepped", "parcel-Moved"):
        assert site.steps(label)["o-1"] == [0, 1, 2, 0, 1, 2]
    assert consumer.stop() == 0
