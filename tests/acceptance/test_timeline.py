"""The timeline and the pending schedules, on real servers, with real processes and Chromium."""

import json
import signal

import pytest
from playwright.sync_api import expect

from tests.acceptance.brokers import broker, only_on_kafka
from tests.acceptance.site import cloud_event
from tests.acceptance.test_console import SCRIPT, click, serve
from tests.waiting import wait_until

__all__ = ["broker", "serve"]
pytestmark = pytest.mark.slow

WORKS = """
    @handler("order")
    def work(event: Stepped):
        note("done", event)
"""
CAUSES = """
    from datetime import timedelta
    from eventbus import Event, publish, schedule

    class Shipped(Event, aggregate="shipment", key="id", name="shipment.sent"):
        id: str

    @handler("order")
    def work(event: Stepped):
        if event.step == 0:
            publish(Shipped(id=f"s-{event.order_id}"))
            later = Stepped(order_id=event.order_id, step=9)
            schedule(later, delay=timedelta(days=3), id=f"remind-{event.order_id}")
        if event.step == 1:
            raise GiveUp(f"No tax rate for {event.order_id}")
"""


def trace(site, *words):
    """The story, and what the command has said on stderr."""
    output = site.run("eventbus", "trace", *words, "--json")
    story, end = json.JSONDecoder().raw_decode(output, start := output.index("["))
    return story, (output[:start] + output[end:]).strip()


def outcomes(story):
    return [(e["id"], d["outcome"], d["attempts"]) for e in story for d in e["deliveries"]]


def entries(site):
    return site.sql("SELECT count(*) FROM eventbus_journalrow")[0][0]


def test_processes_that_share_partitions_write_one_story_with_no_gap(site, broker):
    broker.create_topic(site.topic, partitions=4)
    site.install(WORKS, JOURNAL_DAYS=7)
    site.produce([("o-1", 0)])
    first = site.consume()
    wait_until(lambda: site.seen("done"))
    second, steps = site.consume(), iter(range(1, 10_000))

    def both_have_worked():
        site.produce([(f"o-{order}", step) for step in [next(steps)] for order in range(12)])
        return len({each.pid for each in site.notes("done")}) == 2

    wait_until(both_have_worked, interval=0.5)
    assert first.stop() == 0
    site.produce([("o-1", last := next(steps))])
    wait_until(lambda: ("o-1", last) in site.seen("done"))
    assert second.stop() == 0

    story, warnings = trace(site, "order", "o-1")
    assert outcomes(story) == [(f"o-1-{step}", "done", 1) for step in range(last + 1)]
    assert (entries(site), warnings) == (len(site.seen("done")), "")


@only_on_kafka
def test_a_locked_journal_stops_no_event_and_a_crash_then_shows_as_a_gap(site, kafka):
    kafka.create_topic(site.topic)
    site.install(WORKS, JOURNAL_DAYS=7)
    site.produce([("o-1", 0)])
    consumer = site.consume()
    wait_until(lambda: entries(site) == 1)

    with site.connect() as other, other.transaction():
        other.execute("LOCK TABLE eventbus_journalrow")
        site.produce([("o-1", 1)])
        consumer.wait_for_line("The journal cannot write to the database")
        wait_until(lambda: kafka.committed(site.group(), site.topic) == {0: 2})
        consumer.signal(signal.SIGKILL)
        consumer.wait()

    warning = wait_until(lambda: trace(site, "order", "o-1")[1])
    assert warning.startswith("The journal may have a gap from")
    assert f":{consumer.pid} (shop, the relay, the scheduler) has written nothing since" in warning
    assert outcomes(trace(site, "order", "o-1")[0]) == [("o-1-0", "done", 1)]


@only_on_kafka
def test_entries_outlast_an_outage_of_the_database(site, kafka, postgres, proxy_to):
    kafka.create_topic(site.topic)
    site.install(WORKS, JOURNAL_DAYS=7)
    proxy = proxy_to(postgres)
    address = site.database_url.replace(f":{postgres.port}/", f":{proxy.port}/")
    site.produce([("o-1", 0)])
    consumer = site.consume(env={"SITE_DATABASE": address})
    wait_until(lambda: entries(site) == 1)

    proxy.silent = True
    site.produce([("o-1", 1), ("o-1", 2)])
    wait_until(lambda: len(site.seen("done")) == 3)
    assert "cannot reach the database" in wait_until(lambda: trace(site, "order", "o-1")[1])
    proxy.silent = False
    proxy.cut()

    wait_until(lambda: entries(site) >= 3)
    story, warnings = trace(site, "order", "o-1")
    assert (outcomes(story), warnings) == ([(f"o-1-{n}", "done", 1) for n in range(3)], "")
    assert consumer.stop() == 0


@only_on_kafka
def test_a_celery_tasks_own_retries_and_its_dedupe_are_recorded(site, kafka):
    kafka.create_topic(site.topic)
    handlers = """
        @handler("order", dedupe=True)
        @shared_task(bind=True)
        def render(self, event: Stepped):
            if event.step == 1:
                raise GiveUp("No template")
            if not self.request.retries:
                raise self.retry(exc=ValueError("Cold start"), countdown=0)
            time.sleep(0.05)
    """
    site.install(handlers, JOURNAL_DAYS=7)
    site.produce([("o-1", 0), ("o-1", 0), ("o-1", 1)])
    site.worker()
    site.run("consume", "--until-idle")

    story, _ = trace(site, "order", "o-1")
    assert outcomes(story) == [("o-1-0", "done", 2), ("o-1-1", "failed", 1)]
    (delivery,) = story[0]["deliveries"]
    assert [(each["outcome"], each["error"]) for each in delivery["history"]] == [
        ("retrying", "ValueError: Cold start"),
        ("done", None),
        ("duplicate", None),
    ]
    assert delivery["seconds"] >= 0.05


@only_on_kafka
def test_support_finds_an_order_reads_a_payload_and_cancels_its_schedule(site, kafka, serve):
    """The shipment's topic does not exist, so its event stays in the outbox."""
    admin = serve(CAUSES, JOURNAL_DAYS=7)
    site.produce_raw([cloud_event(SCRIPT, step) for step in range(3)])
    site.consume()
    wait_until(lambda: len(site.stored()) == 2 and entries(site) >= 5)
    wait_until(lambda: site.sql("SELECT 1 FROM eventbus_outboxrow WHERE error <> ''"))

    def search(username):
        page = admin.console(username)
        page.set_viewport_size({"width": 320, "height": 700})
        page.get_by_label("Aggregate id, event id or correlation id").fill(SCRIPT)
        click(page, "button", "Search")
        return page

    def assert_is_text_and_fits(page):
        page.wait_for_load_state()
        expect(page.locator("#content")).to_contain_text(SCRIPT)
        assert page.locator("#content :is(script, img)").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 320

    viewer = search("viewer")
    expect(viewer.locator(".eb-story .eb-status")).to_have_text(
        [
            "Published",
            "Handled",
            "In the outbox",
            "Scheduled",
            "Published",
            "Dead",
            "Published",
            "Held",
        ]
    )
    depths = viewer.locator("[data-depth]").evaluate_all("all => all.map(e => e.dataset.depth)")
    assert depths == ["0", "1", "1", "0", "0"]
    expect(viewer.locator("[data-event='shipment.sent']")).to_contain_text("has not taken it")
    expect(viewer.locator("[data-outcome=failed]")).to_contain_text(f"No tax rate for {SCRIPT}")
    expect(viewer.locator(".eb-story a", has_text="Payload")).to_have_count(0)
    expect(viewer.locator(".eb-story a", has_text="Cancel")).to_have_count(0)
    assert_is_text_and_fits(viewer)

    page = search("operator")
    page.get_by_role("link", name="Payload").last.click()
    expect(page.locator("pre")).to_contain_text('"step": 2')
    assert_is_text_and_fits(page)
    click(page, "link", "Schedules")
    click(page, "link", "List or find pending schedules")
    page.get_by_label("Schedule id or aggregate id").fill(SCRIPT)
    click(page, "button", "Find")
    expect(page.locator("[data-label=Due]")).to_contain_text("in 2 d 23 h")
    assert_is_text_and_fits(page)
    click(page, "link", f"Cancel remind-{SCRIPT}")
    assert_is_text_and_fits(page)
    click(page, "button", "Cancel the schedule")
    expect(page.locator("#content")).to_contain_text("Nothing is scheduled.")

    def shows_cancelled():
        viewer.reload()
        return "Cancelled the schedule" in viewer.locator(".eb-story").text_content()

    wait_until(shows_cancelled)
    expect(viewer.locator(".eb-story .eb-status", has_text="Cancelled")).to_have_count(1)
