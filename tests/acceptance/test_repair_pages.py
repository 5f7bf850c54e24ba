"""The pages that repair, in Chromium, beside a real consumer."""

import os

import pytest
from playwright.sync_api import expect

from tests.acceptance.site import cloud_event
from tests.acceptance.test_console import SCRIPT, click, serve
from tests.waiting import wait_until

__all__ = ["serve"]
pytestmark = pytest.mark.slow

TAXES = """
    @handler("order", dedupe=True, retry=RetryPolicy(delay=600, max_delay=600))
    def work(event: Stepped):
        if event.step in (-1, -2):
            raise GiveUp(f"no tax rate for {'NO' if event.step == -1 else 'XX'}")
        if event.step == -3:
            raise ConnectionError("the gateway is down")
        note("done", event)
"""


def look(page, name):
    """The page fits a phone, and has made no markup of users' text.

    With EVENTBUS_SCREENSHOTS naming a folder, it saves pictures there.
    """
    page.wait_for_load_state()
    assert page.locator("#content :is(script, img)").count() == 0, name
    for width, scheme in [(320, "dark"), (1200, "light")]:
        page.set_viewport_size({"width": width, "height": 700})
        page.emulate_media(color_scheme=scheme)
        assert page.evaluate("document.documentElement.scrollWidth") == width, name
        if folder := os.environ.get("EVENTBUS_SCREENSHOTS"):
            page.screenshot(
                path=f"{folder}/{name}-{width}.png", full_page=True, animations="disabled"
            )


def test_one_message_s_dead_letters_are_discarded_found_in_the_log_and_restored(site, serve):
    admin = serve(TAXES)
    site.produce([*((f"no-{n}", -1) for n in range(150)), *((f"xx-{n}", -2) for n in range(110))])
    site.produce([("no-0", -3), ("no-0", 1), ("no-1", 1)])
    site.consume()
    page = admin.console("operator")
    click(page, "link", "Dead letters")
    expect(page.locator("#content h1")).to_have_text("260 dead letters")
    wait_until(lambda: len(site.stored()) == 263)
    look(page, "list")

    group = page.locator("#eb-causes tr", has_text="no tax rate for NO")
    group.get_by_role("link", name="Discard these").click()
    expect(page.locator("#eb-errors tbody")).to_have_text("GiveUp: no tax rate for NO150")
    expect(page.locator("#eb-released")).to_have_text("3 held events will then run.")
    look(page, "confirm")
    click(page, "button", "Discard")

    expect(page.locator("#eb-retrying")).to_contain_text("the gateway is down")
    expect(page.locator("#content h1")).to_have_text("110 dead letters, and 1 more being retried")
    look(page, "retrying")
    page.locator("#eb-retrying").get_by_label("Select this page").check()
    expect(page.get_by_role("button", name="Replay selected")).to_be_disabled()
    click(page, "button", "Discard selected retries")
    click(page, "button", "Discard")
    wait_until(lambda: site.steps("done") == {"no-0": [1], "no-1": [1]})

    click(page, "link", "Log")
    look(page, "log")
    page.get_by_role("search").get_by_role("textbox").fill("no-7")
    click(page, "button", "Search")
    click(page, "link", "Discarded 150 dead letters")
    look(page, "entry")
    click(page, "link", "Read")
    expect(page.locator("#eb-event")).to_contain_text('"step": -1')
    look(page, "discarded")
    click(page, "link", "Restore")
    click(page, "button", "Restore")
    click(page, "link", "Dead letters")
    page.get_by_label("Error text").fill("for no")
    click(page, "button", "Search")
    expect(page.locator("#eb-letters tbody th")).to_have_text(["no-7"])


def test_a_dead_letter_is_edited_and_its_aggregate_rerun_and_rebuilt(site, serve):
    admin = serve(TAXES)
    key = SCRIPT.replace(" ", "/")
    site.produce_raw([cloud_event(key, -1), cloud_event("o-1", -2), cloud_event(key, 1)])
    site.consume()
    wait_until(lambda: len(site.stored()) == 3)
    page = admin.console("operator")
    click(page, "link", "Dead letters")

    click(page, "link", key)
    click(page, "link", "Replay")
    click(page, "button", "Replay")
    expect(page.locator("#eb-letters tbody th")).to_have_text([key, "o-1"])

    click(page, "link", key)
    look(page, "letter")
    click(page, "link", "Edit and replay")
    data = page.get_by_label("The event's data")
    original = data.input_value()
    data.fill(original.replace("-1", '"</textarea>"'))
    click(page, "button", "Check and compare")
    expect(page.get_by_role("alert")).to_contain_text("Expected `int`, got `str`")
    data.fill(original.replace("-1", "0"))
    click(page, "button", "Check and compare")
    expect(page.locator("#eb-diff :is(del, ins)")).to_have_text(['- "step": -1', '+ "step": 0'])
    look(page, "edit")
    click(page, "button", "Replay with this edit")
    wait_until(lambda: site.steps("done") == {key: [0, 1]})

    site.produce([("o-2", 0), ("o-2", 1)])
    wait_until(lambda: "o-2" in site.steps("done"))
    for link in ("Overview", "shop", "Rerun"):
        click(page, "link", link)
    page.get_by_label("Aggregate id").fill("o-2")
    click(page, "button", "Preview")
    look(page, "rerun")
    page.get_by_label("Aggregate id").fill("o-3")
    expect(page.locator("#eb-rerun")).to_have_count(0)
    page.get_by_label("Aggregate id").fill("o-2")
    click(page, "button", "Preview")
    click(page, "button", "Rerun for o-2")
    wait_until(lambda: site.steps("done")["o-2"] == [0, 1] * 2)

    click(page, "link", "Rebuild")
    expect(page.locator("#eb-rebuild")).to_contain_text("discarded or edited 1 dead letter")
    look(page, "rebuild")
    click(page, "button", "Rebuild shop")
    look(page, "rebuilding")
    expect(page.locator("#eb-rebuilding")).to_contain_text("It has finished, after 5 events.")
    assert site.steps("done")["o-2"] == [0, 1] * 3

    viewer = admin.console("viewer")
    click(viewer, "link", "Log")
    expect(viewer.locator("#eb-log tbody tr")).to_have_count(4)
    look(viewer, "viewer")
