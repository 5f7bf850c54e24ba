"""The console never says OK when it is not: in Chromium, beside several real consumers."""

import json

import pytest
from playwright.sync_api import expect

from eventbus.admin.pages import _TABS
from tests.acceptance.browser import Admin, chromium
from tests.acceptance.scraping import ANY_PORT, Scraper
from tests.acceptance.site import interleaved
from tests.acceptance.test_console import click
from tests.released import install_release
from tests.waiting import wait_until

pytestmark = pytest.mark.slow

HANDLERS = """
    @handler("order")
    def work(event: Stepped):
        if event.order_id == "slow":
            wait_for("slow")
        note("done", event)
"""
SHELL = """
import time
from datetime import timedelta
from eventbus import publish, schedule
from eventbus.operations.health.subscribers import subscriber_named
from tests.acceptance.probe import Stepped
from tests.operations.histories import store_a_week
"""
PHONE = {"viewport": {"width": 320, "height": 700}, "has_touch": True}
SHOP = "/admin/eventbus/console/subscribers/shop/"


@pytest.fixture
def admin(site, kafka):
    kafka.create_topic(site.topic, partitions=4)
    site.install(HANDLERS, admin=True, RELAY_LEASE=4)
    with chromium() as browser:
        yield (admin := Admin(site, browser))
    assert admin.mishaps == []


def shell(site, code):
    site.run("shell", "-c", SHELL + code)


def lag(site, *fields, env=None):
    process = site.start("eventbus", "lag", "--json", env=env)
    assert process.wait(120) == 0, process.describe()
    return {tuple(row[field] for field in fields) for row in json.loads(process.output)}


def verdict(page):
    return page.locator("[data-subscriber=shop] .eb-status").first


def touch_the_peak(page, how):
    """Aims a few pixels beside the highest point of the first chart's line."""
    plot = page.locator(".eb-plot svg").first
    plot.scroll_into_view_if_needed()
    line = plot.locator(".eb-line").get_attribute("d").replace("M", " ").replace("h0", "")
    x, _ = min((tuple(map(float, each.split(","))) for each in line.split()), key=lambda p: p[1])
    box = plot.bounding_box()
    how(box["x"] + box["width"] * x / 1000 + 2, box["y"] + box["height"] / 2)


def test_charts_forms_and_tabs_work_with_a_mouse_and_on_a_phone(site, admin):
    shell(site, 'store_a_week(subscriber_named("shop"), time.time() - 9 * 3600)')
    site.produce(interleaved(4, 2))
    phone, desk = admin.console("operator", **PHONE), admin.console("operator")

    for page, how in [(phone, phone.touchscreen.tap), (desk, desk.mouse.move)]:
        for period in ("day", "week"):
            page.goto(f"{SHOP}?period={period}")
            touch_the_peak(page, how)
            readout = page.locator(".eb-readout.eb-pointed").text_content()
            assert readout.endswith(": 12,500 waiting")
            assert len(readout.split()) >= 6, "It has a date and a time."

    tabs = [tab.bounding_box() for tab in phone.locator(".eb-tabs a").all()]
    assert [tab["x"] + tab["width"] <= 320 for tab in tabs] == [True] * len(_TABS)

    desk.goto(f"{SHOP}seek/?to=latest")
    fields = desk.locator("#eb-seek :is(input:not([type=hidden]), select)")
    assert fields.evaluate_all("all => all.filter(f => !f.labels.length && !f.ariaLabel)") == []
    expect(desk.locator("#eb-preview")).to_contain_text("8 events will be skipped")
    desk.get_by_label("The oldest event that is kept").check()
    expect(desk.get_by_role("button", name="Move shop")).to_have_count(0)
    expect(desk.get_by_text("the preview is withdrawn")).to_be_visible()
    click(desk, "button", "Preview")
    expect(desk.locator("#eb-preview")).to_contain_text("No event will be repeated or skipped.")
    click(desk, "button", "Move shop")
    expect(desk.locator(".messagelist")).to_contain_text("shop has been moved.")


def test_a_page_says_that_it_has_stopped_refreshing_while_text_is_selected(site, admin):
    page = admin.console("viewer")
    page.clock.install()
    page.goto(SHOP)
    page.locator(".eb-reason").select_text()
    site.produce([("o-1", 0)])

    page.clock.fast_forward(6000)

    expect(page.locator("#eb-stale")).to_contain_text("stopped refreshing while text is selected")
    expect(page.locator("#eb-stale")).to_be_in_viewport()
    expect(page.locator("#eb-lag")).to_have_text("0")
    page.evaluate("getSelection().removeAllRanges()")
    expect(page.locator("#eb-lag")).to_have_text("1")
    expect(page.locator("#eb-stale")).to_be_hidden()


def test_killing_every_consumer_is_stopped_for_a_person_a_script_and_prometheus(site, admin):
    consumers = [site.consume(), site.consume()]
    scraper = Scraper(site.start("eventbus", "monitor", *ANY_PORT))
    shell(site, 'schedule(Stepped(order_id="o-1", step=0), delay=timedelta(days=1))')
    site.produce(interleaved(8, 1))
    page = admin.console("operator")
    wait_until(lambda: len(lag(site, "owner") - {(None,)}) == 2 and lag(site, "lag") == {(0,)})
    expect(page.locator("#eb-live")).to_contain_text("A scheduler is serving 5 partitions.")
    expect(page.locator("#content h1")).to_have_text("Every subscriber is OK")

    for consumer in consumers:
        consumer.kill()
    shell(site, 'for n in range(15): publish(Stepped(order_id=f"o-{n}", step=1))')

    row = page.locator("[data-subscriber=shop]")
    expect(row).to_contain_text("No consumer is running, with 15 events waiting.")
    expect(verdict(page)).to_have_text("Stopped")
    expect(page.locator("#content h1")).to_have_text(
        "1 of 1 subscriber, the outbox and the scheduler need a look"
    )
    assert lag(site, "lag", "unsent", "status") == {(0, 15, "stopped")}

    def verdicts():
        found = [each for each in scraper.samples() if each.name.endswith("_status") and each.value]
        return sorted((each.name, each.labels["status"]) for each in found)

    stopped = [("eventbus_scheduler_status", "stopped"), ("eventbus_subscriber_status", "stopped")]
    wait_until(lambda: verdicts() == stopped, interval=1)


def test_a_pause_a_seek_and_a_resume_across_two_processes(site, admin):
    site.consume(), site.consume()
    page = admin.console("operator")
    wait_until(lambda: len(lag(site, "owner") - {(None,)}) == 2)
    site.produce([("slow", 0)], partition=0)
    site.run("eventbus", "pause", "shop", "--partition", "1")
    expect(verdict(page)).to_have_text("Stalled")
    expect(page.locator("[data-subscriber=shop]")).to_contain_text(f"{site.topic}[1] is paused")
    site.open("slow")

    site.run("eventbus", "pause", "shop")
    expect(page.locator("[data-subscriber=shop] [data-label=Lag]")).to_have_text("0")
    site.produce(interleaved(181, 12))
    page.goto(f"{SHOP}seek/?to=latest")
    expect(page.locator("#eb-preview")).to_contain_text("2,172 events will be skipped")
    click(page, "button", "Move shop")
    expect(page.locator("#eb-lag")).to_have_text("0")
    expect(page.locator(".eb-health")).to_contain_text("Handled0/s")
    handled = "SELECT max(handled) FROM eventbus_sample"
    assert site.sql(handled) == [(1,)]

    site.run("eventbus", "resume", "shop")
    page.goto(f"{SHOP}seek/?to=latest")
    site.produce(interleaved(6, 1))
    wait_until(lambda: len(site.seen("done")) == 7)
    click(page, "button", "Move shop")
    site.produce([("last", 0)])
    wait_until(lambda: "last" in site.steps("done") and lag(site, "lag") == {(0,)})
    assert len(site.seen("done")) == 8


def test_this_release_and_the_last_read_each_others_reports(site, kafka, tmp_path):
    released = {"SITE_PACKAGE": install_release(tmp_path / "release")}
    kafka.create_topic(site.topic, partitions=2)
    site.install(HANDLERS)
    site.produce([("slow", 0)], partition=0)
    site.produce([("slow", 1)], partition=1)
    site.consume(env=released), site.consume()
    wait_until(lambda: len(lag(site, "owner") - {(None,)}) == 2)

    for env in (None, released, None):
        wait_until(lambda env=env: lag(site, "status", env=env) == {("stalled",)})
        assert len(lag(site, "owner", env=env) - {(None,)}) == 2

    # Each must have built on the other's sample, or the count would have started again.
    site.produce([("o-1", 0)], partition=0)
    lag(site, "lag", env=released)
    site.produce([("o-2", 0)], partition=0)
    lag(site, "lag")
    ((document,),) = site.sql("SELECT document FROM eventbus_lastreading")
    assert json.loads(bytes(document))["now"][2] == 2
