"""From the database broker to real Kafka, with real processes."""

import pytest

from tests.acceptance.site import Site, in_sequence

HANDLERS = """
@Subscriber("quick").handler("order")
def quick(event: Stepped):
    if event.order_id == "o-0" and not is_open("mended"):
        raise RetryAfter(600)
    note("quick", event)

@Subscriber("slow").handler("order")
def slow(event: Stepped):
    if event.step >= 2 and not is_open("mended"):
        raise RetryAfter(600)
    note("slow", event)
"""
PRELUDE = """
import django; django.setup()
import itertools, time
from datetime import timedelta
from eventbus import cancel, publish, publish_many, schedule
from tests.acceptance.probe import Stepped, is_open
"""
BEFORE = """
publish_many(Stepped(order_id=f"o-{n}", step=step) for step in range(200) for n in range(30))
schedule(Stepped(order_id="reminder", step=0), delay=timedelta(days=1), id="due")
schedule(Stepped(order_id="cancelled", step=0), delay=timedelta(days=1), id="cancelled")
"""
WEB = """
cancel("cancelled")
for step in itertools.count(200):
    publish_many(Stepped(order_id=f"o-{n}", step=step) for n in range(30))
    print("published", step + 1)
    if is_open("enough"):
        break
    time.sleep(0.5)
"""
# Dies with some of its second batch in flight.
KILLED_CUTOVER = """
import os, signal, sys
from django.core.management import call_command
from eventbus.brokers.kafka.producer import KafkaProducer

send, count = KafkaProducer.send, itertools.count()
def dying(*arguments):
    send(*arguments)
    if next(count) == 3500:
        os.kill(os.getpid(), signal.SIGKILL)
KafkaProducer.send = dying
call_command("eventbus", "cutover", "--to", sys.argv[1], "--yes")
"""
TWO_DAYS_ON = """
import datetime
from eventbus import clock
if "SITE_BROKER" in os.environ:
    clock.now = lambda now=clock.now: now() + datetime.timedelta(days=2)
"""


@pytest.mark.slow
def test_a_project_moves_with_nothing_lost_reordered_or_repeated(
    tmp_path, spawn, kafka, postgres_url
):
    site = Site(tmp_path / "site", spawn, "database://", postgres_url)
    site.install(HANDLERS, settings=TWO_DAYS_ON)
    assert site.python("-c", PRELUDE + BEFORE).wait() == 0
    consumer = site.consume()
    consumer.wait_until(lambda: (len(site.seen("quick")), len(site.seen("slow"))) == (5800, 60))
    cutover = ("eventbus", "cutover", "--to", kafka.url, "--yes")
    assert "! A consumer is running at " in site.run(*cutover, status=1)
    assert consumer.stop() == 0
    assert site.sql("SELECT 1 FROM eventbus_logcommit WHERE metadata != ''")

    site.install(HANDLERS, settings=TWO_DAYS_ON, TOPICS={"order": {"PARTITIONS": 3}})
    web = site.python("-c", PRELUDE + WEB)
    web.wait_for_line("published")
    assert site.python("-c", PRELUDE + KILLED_CUTOVER, kafka.url).wait() == -9
    assert 2000 <= sum(kafka.end_offsets(site.topic).values()) < 5942
    assert "The cutover has finished" in site.run(*cutover)

    for command in (["consume"], ["eventbus", "relay"]):
        assert f"has moved to {kafka.url}" in site.run(*command, status=1)
    site.open("enough")
    assert web.wait() == 0
    expected = in_sequence(30, int(web.output.split()[-1])) | {"reminder": [0]}
    site.open("mended")
    # The cancellation is still in the outbox, and must reach Kafka before its schedule is due.
    on_kafka = {"SITE_BROKER": kafka.url}
    assert site.start("eventbus", "relay", "--until-idle", env=on_kafka).wait(120) == 0
    assert site.consume("--until-idle", env=on_kafka).wait(120) == 0
    assert site.steps("quick") == expected
    assert site.steps("slow") == expected
