"""The console in Chromium, beside real consumers."""

import json
import re

import pytest
from playwright.sync_api import expect

from tests.acceptance.browser import Admin, chromium
from tests.acceptance.site import cloud_event
from tests.waiting import wait_until

ACTIONS = re.compile("Pause|Resume|Seek|Replay|Discard")
SCRIPT = "<script>alert(1)</script><img src=x onerror=alert(2)>"
BREAKS_UNTIL_MENDED = """
    @handler("order")
    def work(event: Stepped):
        if event.step == 1 and not is_open("mended"):
            raise GiveUp(f"No tax rate for {event.order_id}")
        note("done", event)
"""


@pytest.fixture
def serve(site, kafka):
    def serve(handlers, **eventbus):
        kafka.create_topic(site.topic)
        site.install(handlers, admin=True, **eventbus)
        admins.append(Admin(site, browser))
        return admins[0]

    admins = []
    with chromium() as browser:
        yield serve
    assert [mishap for admin in admins for mishap in admin.mishaps] == []


def click(page, role, name):
    page.locator("#content").get_by_role(role, name=name, exact=True).click()


def test_an_unfinished_task_pins_the_commit_and_the_admin_names_it(site, kafka, serve):
    admin = serve("""
        @handler("order")
        @shared_task(bind=True)
        def render(self, event: Stepped):
            if event.order_id == "o-slow":
                print(f"My id is {self.request.id}")
                wait_for("slow")
            note("done", event)
    """)
    site.produce([("o-1", 0), ("o-1", 1), ("o-slow", 0), *((f"o-{n}", 2) for n in range(1, 8))])
    worker = site.worker()
    site.consume()
    page = admin.console("operator")

    wait_until(lambda: len(site.seen("done")) == 9)
    row = page.locator("[data-subscriber=shop]")
    expect(row).to_contain_text(f"o-slow has blocked the commit of {site.topic}[0]")
    expect(row.locator(".eb-status")).to_have_text("Stalled")
    expect(row.locator("[data-label=Lag]")).to_have_text("8")
    assert kafka.committed(site.group(), site.topic) == {0: 2}
    (line,) = json.loads(site.run("eventbus", "lag", "--json"))
    assert (line["committed"], line["end"], line["lag"], line["status"]) == (2, 10, 8, "stalled")

    click(page, "link", "shop")
    task_id = re.search(r"My id is (\S+)", worker.output)[1]
    for fact in ("o-slow", "shop.handlers.render", "1 of 10", f"{site.topic}[0]@2", task_id):
        expect(page.locator("#eb-blockers")).to_contain_text(fact)

    site.open("slow")
    expect(page.locator("#eb-lag")).to_have_text("0")
    expect(page.locator("h1 .eb-status")).to_have_text("OK")
    assert kafka.committed(site.group(), site.topic) == {0: 10}


def test_an_operator_replays_pauses_and_resumes_and_a_viewer_cannot(site, serve):
    admin = serve(BREAKS_UNTIL_MENDED)
    site.produce([("o-1", 0), ("o-1", 1), ("o-1", 2)])
    consumer = site.consume()
    wait_until(lambda: len(site.stored()) == 2)

    viewer = admin.console("viewer")
    expect(viewer.locator("[data-subscriber=shop]")).to_contain_text("1 event failed for good")
    for link in ("shop", "Dead letters", "o-1"):
        click(viewer, "link", link)
        expect(viewer.locator("#content")).to_contain_text("work")
        expect(viewer.locator("#content :is(a, button)", has_text=ACTIONS)).to_have_count(0)
    expect(viewer.locator("#content")).not_to_contain_text("order_id")
    token = {"X-CSRFToken": viewer.locator("[name=csrfmiddlewaretoken]").input_value()}
    for action in ("dead-letters/replay/?all=1", "subscribers/shop/pause/"):
        address = f"/admin/eventbus/console/{action}"
        answer = viewer.request.post(address, headers=token, form={"shown_at": 2**34})
        assert (answer.status, "CSRF" in answer.text()) == (403, False)
    assert [state for *_, state in site.stored()] == ["failed", "held"]

    page = admin.console("operator")
    click(page, "link", "Review")
    page.get_by_label("Select o-1").check()
    click(page, "button", "Replay selected")
    site.open("mended")
    click(page, "button", "Replay")
    wait_until(lambda: site.steps("done") == {"o-1": [0, 1, 2]} and not site.stored())
    click(page, "link", "Overview")
    expect(page.locator("[data-subscriber=shop] .eb-status")).to_have_text("OK")
    expect(page.locator("[data-subscriber=shop] [data-label=Lag]")).to_have_text("0")

    click(page, "link", "shop")
    click(page, "link", "Pause")
    click(page, "button", "Pause")
    consumer.wait_for_line("shop is paused")
    site.produce([("o-2", 0)])
    expect(page.locator("#eb-lag")).to_have_text("1")
    assert consumer.stop() == 0
    assert "shop is paused" in site.run("consume", "--until-idle")
    assert "o-2" not in site.steps("done")

    site.consume().wait_for_line("shop is paused")
    click(page, "link", "Resume")
    click(page, "button", "Resume")
    wait_until(lambda: site.steps("done").get("o-2") == [0])
    page.goto("/admin/")
    expect(page.locator(".actionlist a, .actionlist .changelink")).to_contain_text(
        ["Resumed shop", "Paused shop", "Replayed 1 dead letter"]
    )


def test_markup_stays_text_on_every_page_and_fits_a_phone(site, serve):
    admin = serve(BREAKS_UNTIL_MENDED)
    key, value, headers = cloud_event(SCRIPT, 1)
    site.produce_raw([(key, value, [*headers, (SCRIPT, SCRIPT.encode())])])
    site.run("consume", "--until-idle")
    page = admin.console("operator")
    page.set_viewport_size({"width": 360, "height": 700})

    for link, times in [("Dead letters", 2), (SCRIPT, 5), ("Discard", 2), ("Events", 4)]:
        click(page, "link", link)
        page.wait_for_load_state()
        assert page.locator("#content").text_content().count(SCRIPT) >= times, link
        assert page.locator("#content :is(script, img)").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") == 360, link
