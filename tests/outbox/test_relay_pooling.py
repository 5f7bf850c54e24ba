"""The relay and the scheduler beside Django's connection pool, and behind PgBouncer."""

import psycopg
import pytest

from tests.acceptance.site import Site, in_sequence
from tests.services.pgbouncer import PgBouncer

HANDLERS = """
from datetime import timedelta
from eventbus import schedule

@handler("order", dedupe=True)
def step(event: Stepped) -> None:
    if event.step == 2:
        schedule(Stepped(order_id=event.order_id, step=3), delay=timedelta(0))
    note("step", event)
"""
PUBLISH = """
from django.db import transaction
from eventbus import publish_many
from tests.acceptance.probe import Stepped

for step in range(3):
    with transaction.atomic():
        publish_many(Stepped(order_id=f"o-{order}", step=step) for order in range(20))
"""
# The test's thread takes the pool's only connection after the relay and the scheduler have worked.
BESIDE_THE_POOL = """
import threading
from datetime import timedelta
from django.db import connection
from eventbus import schedule
from eventbus.brokers import broker_for
from eventbus.conf import get_connection
from eventbus.models import MalformedSchedule
from eventbus.brokers.base import OutgoingRecord
from eventbus.outbox.relay import Relay
from eventbus.scheduler.service import Scheduler
from tests.acceptance.probe import Stepped
from tests.waiting import wait_until

settings = get_connection()
broker, relay, scheduler = broker_for(settings), Relay(settings), Scheduler(settings)
schedule(Stepped(order_id="o-1", step=0), delay=timedelta(0))
connection.close()
for service in (relay, scheduler):
    threading.Thread(target=service.run, daemon=True).start()
wait_until(relay.is_idle, 30)
producer = broker.producer()
producer.send(OutgoingRecord(settings.prefixed("site.schedules"), b"a/1", b"?"), print)
producer.flush(30)
wait_until(scheduler.is_idle, 30)
assert connection.connection is None, "asking whether it is idle took the pool's connection"
wait_until(MalformedSchedule.objects.exists, 30)
with connection.cursor() as cursor:
    listeners = "SELECT 1 FROM pg_stat_activity WHERE query ^@ 'LISTEN' AND datname = %s"
    name = connection.settings_dict["NAME"]
    wait_until(lambda: cursor.execute(listeners, [name]).fetchall(), 30, "no LISTEN")
"""


def test_the_relay_and_the_scheduler_keep_none_of_the_pools_connections(
    tmp_path, postgres_url, spawn
):
    """F51"""
    site = Site(tmp_path / "site", spawn, "memory://", postgres_url)
    pool = {"min_size": 1, "max_size": 1, "timeout": 10}
    site.install("", settings=f'DATABASES["default"]["OPTIONS"] = {{"pool": {pool}}}')
    site.run("shell", "-c", BESIDE_THE_POOL)


@pytest.mark.slow
def test_behind_pgbouncer_the_relay_polls_and_leaves_nothing_on_shared_connections(
    tmp_path, kafka, postgres, postgres_url, spawn, start_service
):
    """F61, and the whole way from `publish` through a schedule to a deduplicated handler."""
    bouncer = start_service(PgBouncer(postgres))
    site = Site(tmp_path / "site", spawn, kafka.url, bouncer.through(postgres_url))
    kafka.create_topic(site.topic, partitions=2)
    site.install(HANDLERS)
    consumer = site.consume()
    site.run("shell", "-c", PUBLISH)
    consumer.wait_until(lambda: site.steps("step") == in_sequence(20, 4))

    # Open transactions take all of the server connections, one each.
    clients = [psycopg.connect(site.database_url) for _ in range(bouncer.size)]
    leftovers = (
        "SELECT pg_listening_channels() UNION ALL "
        "SELECT name FROM pg_settings WHERE source = 'session' AND name LIKE '%timeout'"
    )
    found = [client.execute(leftovers).fetchall() for client in clients]
    for client in clients:
        client.rollback()
        client.close()
    assert found == [[]] * bouncer.size
    assert consumer.stop() == 0
    assert consumer.output.count("is behind a connection pooler") == 1
    assert "WARNING" not in bouncer.process.output
    assert site.sql("SELECT count(*) FROM eventbus_outboxrow") == [(0,)]
