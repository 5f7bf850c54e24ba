"""The main job on JetStream, with real processes."""

import contextlib
import json
import random
import signal

import pytest

from eventbus.brokers.base import OutgoingRecord
from eventbus.core.records import Partition
from tests.acceptance.site import Site, assert_at_least_once_in_order, in_sequence, interleaved
from tests.acceptance.test_celery import GATED, story
from tests.acceptance.test_dead_letters import BREAKS_ON_STEP_1
from tests.acceptance.test_main_job import BUSY, ONE_SLOW_STEP
from tests.brokers.world import World
from tests.services.proxy import Proxy

NOTING = """
    @handler("order")
    def work(event: Stepped):
        note("done", event)
"""
NEVER_DONE_IN_THE_OWNER = """
    @handler("order")
    def stick(event: Stepped):
        if "OWNER" in os.environ and (event.order_id, event.step) == ("o-0", 20):
            wait_for("never")
"""
PAGES = """
from django.contrib.auth.models import User
from django.test import Client
client = Client(SERVER_NAME="localhost")
client.force_login(User.objects.get_or_create(username="ada", is_staff=True, is_superuser=True)[0])
for page in ["", "subscribers/shop/", "subscribers/shop/seek/", "events/", "outbox/", "schedules/"]:
    answer = client.get(f"/admin/eventbus/console/{page}")
    assert answer.status_code == 200, page
    print(answer.content.decode())
"""


class NatsSite(Site):
    def __init__(self, folder, spawn, broker_url, *others, **options):
        super().__init__(folder, spawn, broker_url, *others, **options)
        self.world = World(broker_url)
        self.world.group = self.group()

    def install(self, handlers, *, create=True, lease=120, **eventbus):
        """A short `lease` is for tests that kill its holder; a long one bears any load."""
        super().install(handlers, OPTIONS={"lease": lease}, **eventbus)
        if create:
            self.world.topic(name=self.topic)

    def produce_raw(self, records, *, partition=-1):
        assert not any(self.world.send(*(OutgoingRecord(self.topic, *each) for each in records)))

    def place(self):
        """(committed, lag)"""
        position = self.world.position(Partition(self.topic, 0))
        return position.committed, position.lag


@pytest.fixture
def site(tmp_path, nats, migrated_url, redis_server, spawn):
    urls = nats.url, migrated_url, redis_server.url
    return NatsSite(tmp_path / "site", spawn, *urls, migrated=True)


def test_every_kind_of_handler_gets_every_event_in_order(site):
    site.install("""
        @handler("order")
        def plain(event: Stepped):
            note("thread", event)

        @Subscriber("async").handler("order")
        async def coroutine(event: Stepped):
            note("async", event)

        @Subscriber("batch").handler("order", batch=200)
        def batch(events: list[Stepped]):
            note("batch", *events)

        @Subscriber("celery").handler("order", batch=50)
        @shared_task
        def task(events: list[Stepped]):
            note("celery", *events)
    """)
    site.produce(interleaved(500, 40))
    site.worker()

    site.run("consume", "--until-idle", timeout=240)

    for label in ("thread", "async", "batch", "celery"):
        assert site.steps(label) == in_sequence(500, 40), label
    rows = json.loads(site.run("eventbus", "lag", "--json"))
    assert [(row["committed"], row["end"], row["lag"]) for row in rows] == [(20_000, 20_000, 0)] * 4


def test_an_unfinished_task_holds_the_commit_and_its_order_even_across_kill_9(site):
    site.install(GATED, lease=5)
    site.produce([("first", 1), ("slow", 1), ("other", 1), ("slow", 2), ("other", 2)])
    site.worker()
    killed = site.consume()
    killed.wait_until(lambda: site.place() == (1, 2))

    killed.kill()
    site.produce([("slow", 3), ("other", 3)])
    heir = site.consume()
    heir.wait_until(lambda: story(site, "other")[-1] == "ended 3")
    assert story(site, "slow") == ["began 1"]
    site.open("slow")

    heir.wait_until(lambda: site.place() == (7, 0))
    assert [step for order, step in site.seen("ended") if order == "slow"] == [1, 1, 2, 3]
    assert site.steps("began")["other"] == [1, 2, 3]


@pytest.mark.parametrize("end", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_standby_takes_over_in_mid_run_and_nothing_is_lost_or_reordered(site, end):
    """One order sticks halfway, so work is left for the standby however late the signal comes."""
    site.install(BUSY + NEVER_DONE_IN_THE_OWNER, lease=5)
    owner = site.consume(env={"OWNER": "1"})
    owner.wait_until(lambda: site.place() == (0, 0))
    standby = site.consume()
    standby.wait_for_line("Standing by")
    site.produce(interleaved(100, 40))
    owner.wait_until(lambda: len(site.notes()) > 1000)

    owner.signal(end)

    standby.wait_until(lambda: site.place() == (4000, 0))
    assert {note.pid for note in site.notes()} == {owner.pid, standby.pid}
    assert_at_least_once_in_order(site.steps("thread"), 100, 40)
    assert_at_least_once_in_order(site.steps("async"), 100, 40)


def test_sigterm_and_a_restart_repeat_nothing(site):
    site.install(BUSY)
    site.produce(interleaved(100, 40))
    consumer = site.consume()
    consumer.wait_until(lambda: len(site.notes()) > 1000)

    assert consumer.stop() == 0
    assert len(site.notes()) < 8000
    site.run("consume", "--until-idle")

    assert site.steps("thread") == site.steps("async") == in_sequence(100, 40)


@pytest.mark.slow
def test_20_000_events_are_handled_once_and_in_order_over_a_link_that_keeps_being_cut(site, nats):
    chance = random.Random(3)
    with contextlib.closing(
        Proxy(nats, delay=0.005, cut_after=lambda: chance.randint(2_000, 800_000))
    ) as proxy:
        site.install(NOTING, URL=proxy.url)
        site.produce(interleaved(500, 40))

        site.run("consume", "--until-idle", timeout=240)

    assert site.steps("done") == in_sequence(500, 40)
    assert proxy.cuts >= 10


def test_a_broken_order_stops_no_other_and_replays_in_order(site):
    site.install(BREAKS_ON_STEP_1.format(options="", name="work"))
    site.produce(interleaved(100, 4))

    site.run("consume", "--until-idle")

    assert site.steps("done") == in_sequence(100, 4) | {"o-0": [0]}
    assert [state for *_, state in site.stored()] == ["failed", "held", "held"]
    site.open("mended")
    site.run("eventbus", "dead-letters", "replay", "--key", "o-0")
    site.run("consume", "--until-idle")
    assert site.steps("done") == in_sequence(100, 4)


def test_an_order_with_more_waiting_than_max_pending_stalls_no_other(site):
    site.install("""
        shop = Subscriber("shop", max_pending=100)

        @handler("order", retry=RetryPolicy(attempts=10**6, delay=0.05, max_delay=0.05))
        def work(event: Stepped):
            assert event.order_id != "o-0" or is_open("mended")
            note("done", event)
    """)
    site.produce([*interleaved(1, 1000), ("late", 0)])
    consumer = site.consume()

    consumer.wait_until(lambda: site.seen("done") == [("late", 0)])
    site.open("mended")

    consumer.wait_until(lambda: len(site.seen("done")) == 1001)
    assert site.steps("done")["o-0"] == list(range(1000))


def test_an_operator_pauses_seeks_and_sees_the_server_go_and_come_back(
    tmp_path, private_nats, postgres_url, spawn
):
    site = NatsSite(tmp_path / "site", spawn, private_nats.url, postgres_url)
    site.install(NOTING, admin=True, settings='ALLOWED_HOSTS = ["localhost"]')
    site.produce(interleaved(1, 2))
    consumer = site.consume()
    consumer.wait_until(lambda: site.place() == (2, 0))

    site.run("eventbus", "pause", "shop")
    consumer.wait_for_line("shop is paused")
    site.produce([("o-0", 2)])
    pages = site.run("shell", "-c", PAGES)
    assert "Paused" in pages
    assert f"{site.topic}[0]@2" in pages
    assert (site.place(), site.steps("done")) == ((2, 1), {"o-0": [0, 1]})

    site.run("eventbus", "seek", "shop", "--offset", "1", "--partition", "0", "--yes")
    consumer.wait_for_line("shop has moved")
    private_nats.kill()
    assert f"NATS at {private_nats.address} is unreachable" in site.run("shell", "-c", PAGES)
    private_nats.start()
    site.run("eventbus", "resume", "shop")

    consumer.wait_until(lambda: site.place() == (3, 0))
    assert site.steps("done") == {"o-0": [0, 1, 1, 2]}


def test_declared_streams_carry_published_and_scheduled_events(site):
    site.install(ONE_SLOW_STEP, create=False, TOPICS={"order": {"PARTITIONS": 1}})
    site.run("eventbus", "topics", "apply")
    script = (
        "import datetime, eventbus; from tests.acceptance.probe import Stepped;"
        "eventbus.publish(Stepped(order_id='direct', step=0), outbox=False);"
        "eventbus.publish(Stepped(order_id='outbox', step=0));"
        "eventbus.schedule(Stepped(order_id='later', step=0), delay=datetime.timedelta(seconds=1))"
    )
    assert site.run("shell", "-v", "0", "-c", script) == ""

    consumer = site.consume()

    consumer.wait_until(lambda: len(site.seen("done")) == 3)
    assert site.steps("done") == {"direct": [0], "outbox": [0], "later": [0]}
    assert consumer.stop() == 0


@pytest.mark.slow
def test_a_rerun_and_a_rebuild_get_past_dedupe(site):
    site.install(NOTING.replace('"order"', '"order", dedupe=True'))
    site.produce(interleaved(2, 3))
    consumer = site.consume()
    consumer.wait_until(lambda: len(site.seen("done")) == 6)

    site.run("eventbus", "rerun", "work", "--key", "o-0", "--yes")
    consumer.wait_until(lambda: len(site.seen("done")) == 9 and not site.stored())
    site.run("eventbus", "rebuild", "shop", "--yes", "--wait")

    assert site.steps("done") == {"o-0": [0, 1, 2] * 3, "o-1": [0, 1, 2] * 2}
