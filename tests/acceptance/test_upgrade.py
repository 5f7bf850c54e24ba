"""What the released version has stored is worked off by today's code."""

import redis

from tests.acceptance.site import Site
from tests.released import install_release

HANDLERS = """
    @handler("order", dedupe=True)
    def work(event: Stepped):
        if event.order_id == "broken" and not is_open("upgraded"):
            raise GiveUp("no")
        if event.order_id == "hung":
            wait_for("upgraded")
        note("done", event)

    @Subscriber("tasks").handler("order")
    @shared_task
    def task(event: Stepped):
        note("task", event)

    @Subscriber("plain").handler("order")
    def plain(event: Stepped):
        if event.order_id == "hung":
            wait_for("upgraded")
        note("plain", event)
"""
PUBLISH = """
from datetime import timedelta
from eventbus import publish, schedule
from tests.acceptance.probe import Stepped
{}
"""


def test_everything_that_the_release_stored_is_worked_off(
    tmp_path, spawn, kafka, postgres_url, private_redis
):
    site = Site(tmp_path / "site", spawn, kafka.url, postgres_url, private_redis.url)
    site.env = {"SITE_PACKAGE": install_release(tmp_path / "release")}
    kafka.create_topic(site.topic)
    site.install(HANDLERS, DRAIN_TIMEOUT=0.2, CELERY_LEASE=600)
    assert site.sql("SELECT name FROM django_migrations") == [("0001_initial",)]

    def shell(*statements):
        site.run("shell", "-c", PUBLISH.format("\n".join(statements)))

    def event(order_id):
        return f'Stepped(order_id="{order_id}", step=0)'

    site.produce([("hung", 0), ("broken", 0), ("broken", 1), ("fine", 0), ("fine", 1)])
    shell(
        f'schedule({event("on-topic")}, delay=timedelta(seconds=1), id="due")',
        f'schedule({event("cancelled")}, delay=timedelta(days=1), id="far")',
    )
    old = site.consume("shop", "plain", "--no-scheduler")
    old.wait_until(lambda: len(site.stored()) == 2 and len(site.seen("plain")) == 4)
    old.wait_until(lambda: site.sql("SELECT count(*) FROM eventbus_outboxrow") == [(0,)])
    old.wait_until(lambda: len(site.seen("done")) == 2)
    assert old.stop() == 0
    (commit,) = kafka.commits(site.group("plain"))
    assert (commit.offset, commit.metadata[:4]) == (0, "eb1:")
    old_sender = site.consume("tasks", "--no-relay", "--no-scheduler")
    queue = redis.Redis.from_url(private_redis.url)
    old_sender.wait_until(lambda: queue.llen(site.namespace * 2) == 3)
    shell(f"publish({event('in-outbox')})", f"schedule({event('in-outbox-2')}, delay=timedelta())")

    site.env = {}
    site.run("migrate")
    site.open("upgraded")
    site.worker()
    old_sender.wait_until(lambda: len(site.seen("task")) == 5)
    old_sender.wait_until(lambda: kafka.committed(site.group("tasks"), site.topic) == {0: 5})
    assert old_sender.stop() == 0
    site.produce([("fine", 0)])
    site.run("eventbus", "dead-letters", "replay", "--all")
    site.run("consume", "--until-idle")

    expected = {order: [0] for order in ("hung", "on-topic", "in-outbox", "in-outbox-2")}
    expected |= {"broken": [0, 1], "fine": [0, 1]}
    assert site.steps("done") == expected
    assert site.steps("plain") == site.steps("task") == expected | {"fine": [0, 1, 0]}
    assert site.stored() == []
