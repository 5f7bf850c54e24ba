"""The scheduler on real Kafka, and on the database broker."""

import time
from datetime import UTC, datetime, timedelta

import pytest
from confluent_kafka import Producer

from eventbus import cancel, schedule
from eventbus.brokers.base import OutgoingRecord, TopicSpec, partition_for
from eventbus.operations.actions.retention import cleaners
from eventbus.outbox.relay import Relay
from eventbus.scheduler.records import write_cancellation, write_schedule
from eventbus.scheduler.service import Scheduler
from eventbus.scheduler.states import read_state, scheduler_states, schedules_by_day
from tests.outbox.conftest import Site
from tests.outbox.events import Step
from tests.waiting import wait_until

pytestmark = pytest.mark.django_db(transaction=True)
PAST, FAR = datetime(2000, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC)
QUICK_GROUP = {"session.timeout.ms": 3000, "heartbeat.interval.ms": 200}


only_on_kafka = pytest.mark.parametrize("site", ["kafka"], indirect=True)


@pytest.fixture(params=["kafka", pytest.param("database", marks=pytest.mark.slow)])
def site(request, settings, spawn):
    url = request.getfixturevalue("kafka").url if request.param == "kafka" else "database://"
    site = Site(settings, spawn, url)
    create_topic(site, "walk", partitions=3)
    return site


def create_topic(site, name, partitions=1, config=None):
    spec = TopicSpec(name=site.topic(name), partitions=partitions, config=config or {})
    site.admin.create_topic(spec, 30)


def foreign(site, at, walker):
    event = b'{"walker": "%s", "number": 1}' % walker.encode()
    return write_schedule(at, OutgoingRecord(site.topic("walk"), walker.encode(), event))


def pending(site):
    return sum(schedules_by_day(scheduler_states(site.connection, 30)).values())


def test_an_event_fires_with_no_other_traffic_and_never_early(site, serve):
    schedule(Step(walker="bob"), at=FAR)
    serve(Relay(site.connection))
    serve(Scheduler(site.connection))
    wait_until(lambda: pending(site) == 1, interval=0.2)
    due = datetime.now(UTC) + timedelta(seconds=1)
    schedule(Step(walker="ann", number=1), at=due)
    site.await_numbers({"ann": [1]})
    assert site.records()[0].timestamp >= int(due.timestamp() * 1000)

    names = [site.topic("shop.schedules"), site.topic("shop.schedules_states")]
    made = site.admin.describe_topics(names, 30).values()
    assert [(t.partitions, t.config["cleanup.policy"]) for t in made] == [(5, "compact")] * 2


@only_on_kafka
def test_f25_a_restart_fires_nothing_before_the_end_of_the_log(site, kafka):
    name = kafka.create_topic(site.topic("shop.schedules"), config={"cleanup.policy": "compact"})
    producer = Producer({"bootstrap.servers": kafka.bootstrap})
    producer.produce(name, foreign(site, PAST, "cancelled"), b"a/1")
    producer.produce(name, foreign(site, PAST, "kept"), b"b/1")
    # A replay that ended at the first record "from now" would stop here.
    producer.produce(
        name, foreign(site, FAR, "far"), b"c/1", timestamp=int(time.time() + 900) * 1000
    )
    for number in range(10_000):
        producer.produce(name, foreign(site, FAR, "far"), b"far %d/1" % number)
    producer.produce(name, write_cancellation(), b"a/2")
    assert producer.flush(60) == 0

    assert site.command("scheduler", "--until-idle").wait() == 0
    assert site.numbers() == {"kept": [1]}
    states = [read_state(record.value) for record in site.records("shop.schedules_states")]
    assert (states[0].state, states[-1].state) == ("loading", "loaded")


@pytest.mark.slow
@pytest.mark.parametrize("site", ["database"], indirect=True)
def test_f25_a_cancellation_far_down_the_log_is_read_before_anything_fires(site):
    create_topic(site, "shop.schedules", config={"cleanup.policy": "compact"})
    site.write(
        "shop.schedules",
        (b"a/1", foreign(site, PAST, "cancelled")),
        (b"b/1", foreign(site, PAST, "kept")),
        *((b"far %d/1" % number, foreign(site, FAR, "far")) for number in range(3000)),
        (b"a/2", write_cancellation()),
    )

    assert site.command("scheduler", "--until-idle").wait() == 0
    assert site.numbers() == {"kept": [1]}


def test_kill_9_of_the_scheduler_loses_nothing(site):
    site.configure(OPTIONS=QUICK_GROUP)
    create_topic(site, "shop.schedules", config={"cleanup.policy": "compact"})
    walkers = [str(number) for number in range(12_000)]
    site.write("shop.schedules", *((f"{w}/1".encode(), foreign(site, PAST, w)) for w in walkers))

    def fired():
        return sum(span.end for span in site.admin.offset_ranges([site.topic("walk")], 30).values())

    scheduler = site.command("scheduler")
    scheduler.wait_until(fired)
    scheduler.kill()
    assert site.command("scheduler", "--until-idle").wait(120) == 0
    assert site.numbers().keys() == set(walkers)


def test_two_schedulers_share_the_partitions_and_one_takes_over(site, serve):
    site.configure(OPTIONS=QUICK_GROUP)
    schedule(Step(walker="far"), at=FAR)
    site.drain()
    first, second = serve(Scheduler(site.connection)), serve(Scheduler(site.connection))
    second.set_paused(True)

    def paused():
        return {state.paused for state in scheduler_states(site.connection, 30)}

    wait_until(lambda: paused() == {True, False}, interval=0.2)
    for number in range(30):
        schedule(Step(walker=str(number), number=1), at=PAST, id=str(number))
    site.drain()
    wait_until(first.is_idle)
    assert 0 < len(site.numbers()) < 30
    second.stop()
    site.await_numbers({str(number): [1] for number in range(30)})


@pytest.mark.slow
def test_a_partition_without_a_leader_holds_only_its_own_schedules(
    settings, spawn, kafka_cluster, serve
):
    """F45, for a relay and a scheduler that are running, and for new ones."""
    site = Site(settings, spawn, kafka_cluster.url)
    kafka_cluster.create_topic([[1]], site.topic("walk"))
    kafka_cluster.create_topic([[1], [1]], site.topic("shop.schedules_states"))
    name = site.topic("shop.schedules")
    kafka_cluster.create_topic([[1], [2]], name, {"cleanup.policy": "compact"})
    ids = {partition_for(b"%d" % n, 2): str(n) for n in range(20)}

    def fires(number, partition=0):
        delay = timedelta(seconds=1)
        schedule(Step(walker="ann", number=number), delay=delay, id=ids[partition])
        site.await_numbers({"ann": list(range(number + 1))})

    running = [serve(Relay(site.connection)), serve(Scheduler(site.connection))]
    fires(0)
    kafka_cluster.brokers[2].stop()
    wait_until(lambda: kafka_cluster.leaders(name) == [1, -1], interval=0.2)
    fires(1)
    for service in running:
        service.stop()
    serve(Relay(site.connection))
    serve(Scheduler(site.connection))
    wait_until(lambda: running[1]._consumer is None)
    fires(2)
    kafka_cluster.heal()
    fires(3, partition=1)


def test_a_restart_after_compaction_finds_exactly_what_is_pending(site, fake_clock):
    eager = {"segment.ms": 100, "min.cleanable.dirty.ratio": 0, "delete.retention.ms": 100}
    site.configure(TOPICS={"shop.schedules": {"PARTITIONS": 1, "CONFIG": eager}})
    hour = timedelta(hours=1)
    schedule(Step(walker="fired", number=1), delay=-hour)
    cancel(schedule(Step(walker="cancelled", number=1), delay=hour))
    schedule(Step(walker="postponed", number=1), delay=hour, id="p")
    schedule(Step(walker="postponed", number=2), delay=2 * hour, id="p")
    schedule(Step(walker="advanced", number=1), delay=hour, id="a")
    schedule(Step(walker="advanced", number=2), delay=-hour, id="a")
    site.drain()

    def run_until(condition):
        scheduler = Scheduler(site.connection)
        wait_until(lambda: not scheduler.step() and condition())
        scheduler.close()

    def log():
        return [r for r in site.records("shop.schedules") if not r.key.startswith(b"filler")]

    run_until(lambda: sum(record.value is None for record in log()) >= 6 or len(log()) == 1)

    def compacted():
        # Only closed segments are cleaned, and only a write closes one.
        site.write("shop.schedules", (b"filler/1", None))
        for cleaner in cleaners():
            cleaner.run_once()
        return len(log()) == 1

    wait_until(compacted, 120, interval=0.2)
    fake_clock.advance(3 * hour)
    run_until(lambda: "postponed" in site.numbers())
    assert site.numbers() == {"fired": [1], "advanced": [2], "postponed": [2]}
