"""In a backlog, the relay takes turns between topics and tenants, and keeps each one's order."""

import random
from collections import Counter
from datetime import timedelta

import pytest
from django.core.management import call_command
from django.db import connection
from django.test.utils import CaptureQueriesContext

from eventbus import event_context, publish, publish_many, schedule
from eventbus.models import OutboxRow
from eventbus.outbox import sender, table
from eventbus.outbox.relay import Relay
from tests.outbox.conftest import Site
from tests.outbox.events import Hop, Step

pytestmark = pytest.mark.django_db
WINDOW = 100
HELD = OutboxRow.State.HELD


@pytest.fixture(autouse=True)
def _small_window(monkeypatch):
    for module in (table, sender):
        monkeypatch.setattr(module, "WINDOW", WINDOW)


@pytest.fixture
def memory(memory):
    memory.configure(TENANT_HEADER="tenant")
    return memory


@pytest.fixture
def relay(memory):
    return Relay(memory.connection)


def backlog(tenant, count, cls=Step):
    events = (cls(walker=f"{tenant} {n}") for n in range(count))
    publish_many(events, headers={"tenant": tenant})


def sent_by_tenant(site):
    return Counter(dict(record.headers)["tenant"].decode() for record in site.records())


def waiting():
    return {bytes(key).decode() for key in OutboxRow.objects.values_list("key", flat=True)}


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize(
    "broker", ["database", "kafka", pytest.param("nats", marks=pytest.mark.slow)]
)
def test_another_topic_and_another_tenant_go_in_the_first_pass(request, settings, spawn, broker):
    url = "database://" if broker == "database" else request.getfixturevalue(broker).url
    site = Site(settings, spawn, url)
    topics = {name: {"PARTITIONS": 1} for name in ("walk", "hop")}
    site.configure(TENANT_HEADER="tenant", TOPICS=topics)
    call_command("eventbus", "topics", "apply")
    backlog("big", 5 * WINDOW)
    backlog("big", 1, Hop)
    backlog("small", 1)

    relay = Relay(site.connection)
    relay.run_once()
    relay._sender.wait(30)
    relay.close()

    assert site.numbers("hop") == {"big 0": [0]}
    assert sent_by_tenant(site) == {"big": WINDOW, "small": 1}


def test_topics_take_turns_with_no_tenant_header(memory):
    memory.configure(TENANT_HEADER=None)
    backlog("big", 5 * WINDOW)
    backlog("other", 3, Hop)
    assert Relay(memory.connection).run_once() == WINDOW + 3
    assert len(memory.numbers("hop")) == 3


def test_schedules_take_turns_by_tenant(memory, relay):
    for tenant, count in [("big", 2 * WINDOW), ("small", 1)]:
        with event_context(headers={"tenant": tenant}):
            for n in range(count):
                schedule(Step(walker="ann"), delay=timedelta(days=1), id=f"{tenant} {n}")
    relay.run_once()
    assert {key.split()[0] for key in waiting()} == {"big"}


def test_two_backlogs_share_each_pass_evenly(memory, relay):
    backlog("first", 6 * WINDOW)
    backlog("second", 6 * WINDOW)
    relay.run_once()
    before = sent_by_tenant(memory)
    assert [relay.run_once() for _ in range(3)] == [WINDOW] * 3
    assert sent_by_tenant(memory) - before == {"first": 150, "second": 150}


def test_a_topic_of_many_tenants_has_one_turn_among_topics(memory, relay):
    for n in range(4 * WINDOW):
        backlog(f"tenant-{n}", 1)
    backlog("late", 1, Hop)
    with CaptureQueriesContext(connection) as queries:
        relay.run_once()
    assert memory.numbers("hop") == {"late 0": [0]}
    assert len(queries) < 70


def test_every_tenant_has_a_turn_before_any_has_a_second(memory, relay):
    backlog("big", 10 * WINDOW)
    tenants = [f"tenant-{n}" for n in range(45)]
    for tenant in tenants:
        backlog(tenant, 6)
    for _ in range(3):
        relay.run_once()
    assert sent_by_tenant(memory).keys() == {"big", *tenants}


def test_more_topics_than_one_pass_looks_at_all_get_a_turn(memory, relay):
    backlog("big", 10 * WINDOW)
    for n in range(25):
        memory.configure(AGGREGATES={"hop": {"TOPIC": f"hop-{n}"}})
        backlog("big", 20, Hop)
    for _ in range(3):
        relay.run_once()
    assert all(memory.numbers(f"hop-{n}") for n in range(25))


def test_a_row_does_not_overtake_its_aggregates_row_of_another_tenant(memory, relay):
    backlog("big", 6 * WINDOW)
    for number, tenant in enumerate(["big", "", "big", "small"]):
        publish(Step(walker="ann", number=number), headers={"tenant": tenant})
    for _ in range(3):
        relay.run_once()
    assert memory.numbers()["ann"] == [0, 1, 2, 3]
    assert OutboxRow.objects.count() > WINDOW


def test_a_row_does_not_overtake_a_failed_one(memory, relay):
    publish(Step(walker="ann", number=0))
    OutboxRow.objects.update(version=2)
    relay.run_once()
    backlog("big", 3 * WINDOW)
    publish(Step(walker="ann", number=1), headers={"tenant": "small"})
    relay.run_once()
    assert "ann" not in memory.numbers()
    assert OutboxRow.objects.latest("id").state == HELD


def test_large_values_of_one_tenant_leave_room_for_another(memory, relay, monkeypatch):
    monkeypatch.setattr(table, "_LARGE_VALUES_BUDGET", 20_000)
    for tenant, count in [("first", 30), ("second", 30), ("small", 1)]:
        events = (Step(walker=f"{tenant} {n}", padding="x" * 5000) for n in range(count))
        publish_many(events, headers={"tenant": tenant})
    assert relay.run_once() < 10
    assert sent_by_tenant(memory)["small"] == 1


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_tenants_and_rows_of_the_previous_release_keeps_order(memory, relay, seed):
    chance, counts = random.Random(seed), Counter()
    for _ in range(4):
        for _ in range(25):
            walkers = [f"w{chance.randrange(150)}" for _ in range(chance.choice([1, 1, 5, 40]))]
            events = []
            for walker in walkers:
                events.append(Step(walker=walker, number=counts[walker]))
                counts[walker] += 1
            tenant = chance.choice(["", "old", "a", "b", f"t{chance.randrange(50)}"])
            ids = publish_many(events, headers={"tenant": tenant})
            if tenant == "old":
                OutboxRow.objects.filter(event_id__in=ids).update(turn_key=None)
        relay.run_once()
    relay.drain()
    assert memory.numbers() == {walker: list(range(count)) for walker, count in counts.items()}


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("walkers", [1, 3000])
def test_a_pass_reads_little_of_a_backlog_that_the_statistics_have_missed(relay, walkers):
    if connection.pg_version < 150000:
        pytest.skip("needs PostgreSQL 15, to count what is read")

    def blocks_read():
        cursor.execute("SELECT pg_stat_force_next_flush()")
        cursor.execute(
            "SELECT idx_blks_hit + idx_blks_read FROM pg_statio_user_tables "
            "WHERE relname = 'eventbus_outboxrow'"
        )
        return cursor.fetchone()[0]

    with connection.cursor() as cursor:
        backlog("big", 300)
        cursor.execute("ANALYZE eventbus_outboxrow; DELETE FROM eventbus_outboxrow")
        cursor.execute("ANALYZE eventbus_outboxrow")
        publish_many(Step(walker=str(n % walkers)) for n in range(3000))
        cursor.execute("UPDATE eventbus_outboxrow SET turn_key = turn_key + id")
        OutboxRow.objects.filter(id=OutboxRow.objects.latest("id").id).update(lane=0, state=HELD)
        before = blocks_read()
        assert relay.run_once() > 0
        assert blocks_read() - before < 15 * WINDOW
