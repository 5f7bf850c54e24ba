"""Whole processes on the database broker, beyond the tests that run on each broker."""

import pytest

from tests.acceptance.brokers import broker, only_on_the_database
from tests.acceptance.site import Site, in_sequence

__all__ = ["broker"]
pytestmark = only_on_the_database

NOTES = """
    @handler("order")
    def work(event: Stepped):
        note("done", event)
"""
GONE = """
    @Subscriber("gone").handler("order")
    def old(event: Stepped): ...
"""
OVERVIEW = """
from django.contrib.auth.models import User
from django.test import Client

client = Client(SERVER_NAME="localhost")
client.force_login(User.objects.get_or_create(username="a", is_staff=True, is_superuser=True)[0])
print(client.get("/admin/eventbus/console/").text)
"""
FREEZES_WITH_THE_LOCK = """
import os, signal
from eventbus.brokers import broker_for
from eventbus.brokers.database.log import change_log
from eventbus.conf import get_connection

def freeze(log):
    print("locked", flush=True)
    os.kill(os.getpid(), signal.SIGSTOP)

change_log(broker_for(get_connection()).pool, lambda log: None)
change_log(broker_for(get_connection()).pool, freeze)
"""
PRELUDE = """
from datetime import timedelta
from eventbus import cancel, publish, schedule
from tests.acceptance.probe import Stepped
"""
EIGHT_DAYS = 8 * 24 * 3_600_000


def shell(site, code):
    return site.run("shell", "-c", PRELUDE + code)


def test_published_and_scheduled_events_are_handled_with_no_topic_declared(site):
    site.install(NOTES)
    shell(
        site,
        """
for step in range(3):
    publish(Stepped(order_id="o-0", step=step))
publish(Stepped(order_id="direct", step=0), outbox=False)
schedule(Stepped(order_id="due", step=0), delay=timedelta(seconds=-1))
schedule(Stepped(order_id="later", step=0), delay=timedelta(days=1))
""",
    )

    output = site.run("consume", "--until-idle")

    assert site.steps("done") == {"o-0": [0, 1, 2], "direct": [0], "due": [0]}
    assert "WARNING" not in output


@pytest.mark.slow
def test_the_log_keeps_old_events_for_a_removed_subscriber_until_it_is_forgotten(site, broker):
    site.install(NOTES + GONE, admin=True)
    site.run("consume", "--until-idle")
    site.install(NOTES, admin=True)
    site.produce(("o-0", step) for step in range(3))
    site.run("consume", "--until-idle")
    site.sql(f"UPDATE eventbus_logrecord SET written_at = written_at - {EIGHT_DAYS}")

    def stored_after_consuming():
        site.run("consume", "--until-idle")
        return site.sql("SELECT count(*) FROM eventbus_logrecord")[0][0]

    def overview():
        return shell(site, OVERVIEW)

    assert stored_after_consuming() == 3
    page = overview()
    assert "gone is holding the log back." in page
    assert f"It has yet to handle 3 events of {site.topic}." in page
    assert "manage.py eventbus forget gone" in page
    assert "shop is holding" not in page

    assert "no longer keeps" not in site.run("eventbus", "forget", "shop")
    assert f"no longer keeps events for it in: {site.topic}." in site.run(
        "eventbus", "forget", "gone"
    )

    assert stored_after_consuming() == 0
    assert "holding the log back" not in overview()
    assert site.steps("done") == in_sequence(1, 3)


@pytest.mark.slow
def test_the_commands_read_and_move_the_log(site):
    site.install(NOTES, TOPICS={"order": {"PARTITIONS": 2}})
    site.run("eventbus", "topics", "apply")
    site.produce(("o-0", step) for step in range(3))

    assert '"lag": 3' in site.run("eventbus", "lag", "--json")
    site.run("consume", "--until-idle")
    site.run("eventbus", "seek", "shop", "--time", "2000-01-01T00:00:00Z", "--yes")
    site.run("consume", "--until-idle")
    tail = site.start("eventbus", "tail", "order")

    tail.wait_for_line("o-0")
    assert site.steps("done") == {"o-0": [0, 1, 2, 0, 1, 2]}


@pytest.mark.slow
def test_a_process_that_freezes_with_the_logs_lock_stops_others_only_briefly(site):
    """F43"""
    site.install(NOTES)
    frozen = site.start("shell", "-c", FREEZES_WITH_THE_LOCK)
    frozen.wait_for_line("locked")
    shell(site, 'publish(Stepped(order_id="o-0", step=0))')

    site.run("consume", "--until-idle")

    assert site.steps("done") == {"o-0": [0]}


@pytest.mark.slow
def test_two_services_share_events_through_a_third_database(
    site, tmp_path, spawn, postgres, request
):
    """`site` is only the owner of the shared database here."""
    site.install("")
    services = []
    for name, handlers in [("orders", ""), ("billing", NOTES)]:
        url = postgres.create_database()
        request.addfinalizer(lambda url=url: postgres.drop_database(url))
        services.append(Site(tmp_path / name, spawn, "database://events", url))
        shared = f'DATABASES["events"] = dj_database_url.parse({site.database_url!r})'
        services[-1].install(
            handlers, settings=shared, SERVICE=name, NAMESPACE=None, OUTBOX_DATABASES=[]
        )
    orders, billing = services
    shell(orders, 'for step in range(3): publish(Stepped(order_id="o-0", step=step))')

    orders.run("consume", "--until-idle")
    billing.run("consume", "--until-idle")

    assert billing.steps("done") == in_sequence(1, 3)
