"""What a newcomer meets: a default SQLite file, a wrong URL, and topics that nobody has made."""

import sqlite3
from contextlib import closing

import pytest

from tests.acceptance.site import Site

COUNTER = """
from django.db import transaction

def add_one(seconds):
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SELECT value FROM counter")
        ((value,),) = cursor.fetchall()
        time.sleep(seconds)
        cursor.execute("UPDATE counter SET value = %s", [value + 1])

@Subscriber("shop", retry=RetryPolicy(attempts=1, detect_outages=False)).handler("order")
def count(event: Stepped):
    add_one(0.02)
    note("counted", event)
"""
IMPATIENT_WRITER = """
import sqlite3, sys
other = sqlite3.connect(sys.argv[1], timeout=3, isolation_level=None)
for _ in range(3):
    other.executescript("BEGIN IMMEDIATE; UPDATE counter SET value = value + 1; COMMIT")
"""


def on_sqlite(tmp_path, spawn, url):
    """With the DATABASES that `startproject` writes: no OPTIONS."""
    site = Site(tmp_path / "site", spawn, url, f"sqlite:///{tmp_path}/db.sqlite3")
    sql(tmp_path, "CREATE TABLE counter AS SELECT 0 AS value")
    return site


def sql(folder, statement):
    with closing(sqlite3.connect(folder / "db.sqlite3", timeout=30)) as database:
        return database.execute(statement).fetchall()


@pytest.mark.slow
def test_handlers_that_read_and_then_write_share_sqlite_with_another_process(
    tmp_path, spawn, kafka
):
    site = on_sqlite(tmp_path, spawn, kafka.url)
    kafka.create_topic(site.topic, partitions=1)
    site.install(COUNTER)
    site.produce([(f"o-{number}", 0) for number in range(150)])
    consumer = site.consume("--until-idle")
    consumer.wait_until(lambda: site.seen("counted"))
    writer = site.python("-c", IMPATIENT_WRITER, tmp_path / "db.sqlite3")
    assert (writer.wait(), consumer.wait(120)) == (0, 0)
    assert "locked" not in consumer.output
    assert sql(tmp_path, "SELECT value FROM counter") == [(153,)]


def test_no_hint_offers_the_memory_broker_and_consume_warns_of_it(tmp_path, spawn):
    site = on_sqlite(tmp_path, spawn, "memory://")
    site.install("")
    assert "memory://, which forgets every event" in site.run("consume", "--until-idle")
    site.install("", URL="memry://")
    hint = site.run("check", status=1).partition("HINT:")[2]
    assert "kafka" in hint
    assert "memory" not in hint


@pytest.mark.slow
@pytest.mark.parametrize("broker", ["kafka", "nats"])
def test_a_topic_that_is_used_but_neither_declared_nor_there_is_listed(
    tmp_path, spawn, request, broker
):
    site = on_sqlite(tmp_path, spawn, request.getfixturevalue(broker).url)
    code = """
        from eventbus import Event

        class Paid(Event, aggregate="payment", key="id", name="payment.made"):
            id: str

        @handler("order")
        def work(event: Stepped): ...
        """
    site.install(code)
    output = site.run("eventbus", "topics", "plan")
    assert f"? {site.topic}\n    It is used by shop.handlers.work, but" in output
    assert f"? {site.namespace}.payment\n    It is used by shop.handlers.Paid, but" in output
    assert 'add "order": {"PARTITIONS": 1} to EVENTBUS["default"]["TOPICS"]' in output

    consumer = site.consume()
    assert 'run "manage.py eventbus topics apply"' in consumer.wait_for_line("Waiting for it.")
    site.install(code, TOPICS={"order": {"PARTITIONS": 1}})
    assert f"? {site.topic}" not in site.run("eventbus", "topics", "apply")
    site.install(code)
    assert f"? {site.topic}" not in site.run("eventbus", "topics", "plan")
