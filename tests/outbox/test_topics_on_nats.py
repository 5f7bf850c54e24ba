"""A broker with one partition a topic, and no compaction."""

from datetime import timedelta

import pytest

from eventbus import cancel, publish, schedule
from eventbus.scheduler.service import Scheduler
from tests.outbox.conftest import Site
from tests.outbox.events import Step
from tests.outbox.test_topics import topics
from tests.waiting import wait_until


@pytest.fixture
def site(settings, spawn, nats):
    site = Site(settings, spawn, nats.url)
    config = {"retention.ms": 3_600_000, "segment.ms": 1000}
    site.configure(TOPICS={"walk": {"PARTITIONS": 3, "CONFIG": config}})
    assert topics("apply")[0] == 0
    return site


def test_what_the_broker_cannot_have_is_named_and_is_no_difference(site):
    status, output = topics("plan")
    assert (status, "ignored: 3 partitions, segment.ms" in output) == (0, True)


@pytest.mark.django_db
def test_schedules_outlive_a_restart_and_fire_once(site, fake_clock):
    publish(Step(walker="ann", number=1))
    schedule(Step(walker="ann", number=2), delay=timedelta(0))
    schedule(Step(walker="ann", number=3), delay=timedelta(hours=1))
    cancel(schedule(Step(walker="bob"), delay=timedelta(hours=1)))
    site.drain()
    for expected, tombstones in (([1, 2], 3), ([1, 2, 3], 4)):
        scheduler = Scheduler(site.connection)

        def erased(scheduler=scheduler, tombstones=tombstones):
            scheduler.step()
            return [r.value for r in site.records("shop.schedules")].count(None) >= tombstones

        wait_until(erased)
        scheduler.close()
        assert site.numbers() == {"ann": expected}
        fake_clock.advance(timedelta(hours=1))
