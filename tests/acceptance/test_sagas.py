"""Sagas in real processes: under kills on Kafka, on the other brokers, and in Chromium."""

import json
import random
import signal

import pytest
from playwright.sync_api import expect

from tests.acceptance.browser import Admin, chromium
from tests.waiting import wait_until

MODELS = """
from datetime import timedelta
from django.db import models
from eventbus import Event, publish
from eventbus.sagas import Saga, on, on_timeout

class Placed(Event, aggregate="sale", key="sale", name="placed"):
    sale: str
    patience: int

class Taken(Event, aggregate="charge", key="charge", name="taken"):
    charge: str
    sale: str

class Sent(Event, aggregate="parcel", key="sale", name="sent"):
    sale: str

class Asked(Event, aggregate="request", key="sale", name="asked"):
    sale: str
    what: str

class Effect(models.Model):
    sale = models.CharField(max_length=100)
    what = models.CharField(max_length=10)

class Checkout(Saga):
    states = ("paying", "shipping", "done", "cancelled")
    unmatched_after = timedelta(seconds=0)
    steps = models.IntegerField(default=0)

    def ask(self, what):
        self.steps += 1
        publish(Asked(sale=self.key, what=what))

    @on(Placed, starts=True)
    def placed(self, event: Placed):
        self.ask("pay")
        self.goto("paying", timeout=timedelta(seconds=event.patience))

    @on(Taken, state="paying", key="sale")
    def paid(self, event: Taken):
        self.ask("ship")
        self.goto("shipping")

    @on(Sent, state="shipping")
    def sent(self, event: Sent):
        self.ask("thank")
        self.finish("done")

    @on_timeout("paying")
    def unpaid(self):
        self.ask("cancel")
        self.finish("cancelled")

    @on(Taken, state="cancelled", key="sale")
    def paid_too_late(self, event: Taken):
        self.ask("refund")
"""
HANDLERS = """
    from shop.models import Asked, Effect

    @handler("request", dedupe=True)
    def record(event: Asked):
        Effect.objects.create(sale=event.sale, what=event.what)
"""
PUBLISH = """
import json
from eventbus import publish_many
from shop import models
events = json.load(open("events.json"))
publish_many(getattr(models, name)(**fields) for name, fields in events)
"""
DONE, CANCELLED = ["pay", "ship", "thank"], ["pay", "cancel"]
REFUNDED = [*CANCELLED, "refund"]
SCRIPT = "<img src=x onerror=alert(1)>/?&#"


def install(site, **options):
    """The saga's own topic is left for `consume` to create."""
    (site.folder / "shop" / "models.py").write_text(MODELS)
    topics = ["sale", "charge", "parcel", "request"]
    site.install(HANDLERS, TOPICS={name: {"PARTITIONS": 1} for name in topics}, **options)
    site.run("migrate", "--run-syncdb")


def publish(site, events):
    (site.folder / "events.json").write_text(json.dumps(events))
    site.run("shell", "-c", PUBLISH)


def placed(sale, patience=3600):
    return "Placed", {"sale": sale, "patience": patience}


def taken(sale):
    return "Taken", {"sale": sale, "charge": f"c-{sale}"}


def sent(sale):
    return "Sent", {"sale": sale}


def effects(site):
    found = {}
    for sale, what in site.sql("SELECT sale, what FROM shop_effect ORDER BY id"):
        found.setdefault(sale, []).append(what)
    return found


def count(site, rows):
    return site.sql(f"SELECT count(*) FROM {rows}")[0][0]


def create_topics(site, kafka):
    for name in ("sale", "charge", "parcel", "request"):
        kafka.create_topic(f"{site.namespace}.{name}", partitions=4)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_a_thousand_checkouts_end_right_with_two_consumers_that_are_killed(site, kafka):
    install(site)
    create_topics(site, kafka)
    dice, sales = random.Random(18), [f"s-{number}" for number in range(1000)]
    paid, unpaid, racing = sales[:700], sales[700:850], sales[850:]
    events = [each for sale in paid for each in (placed(sale), taken(sale), sent(sale))]
    events += [placed(sale, patience=1) for sale in unpaid]
    # These are paid about when their timeouts fire, so either may win.
    events += [each for sale in racing for each in (placed(sale, patience=0), taken(sale))]
    events += map(sent, racing)
    dice.shuffle(events)
    publish(site, events)

    consumers = [site.consume(), site.consume()]
    for kill in range(1, 7):
        wait_until(lambda n=kill: count(site, "eventbus_sagahistoryentry") > 330 * n, 200)
        consumers[kill % 2].signal(signal.SIGKILL)
        consumers[kill % 2] = site.consume()
    wait_until(lambda: count(site, "shop_effect") >= 3 * 850 + 2 * 150, 400)
    wait_until(lambda: not count(site, "eventbus_outboxrow"))
    assert [consumer.stop() for consumer in consumers[1:]] == [0]
    consumers[0].kill()
    site.run("consume", "--until-idle")

    found = effects(site)
    rows = site.sql("SELECT key, state, steps FROM shop_checkout WHERE state_is_final")
    endings = {key: (state, steps, found[key]) for key, state, steps in rows}
    assert [sale for sale in paid if endings[sale] != ("done", 3, DONE)] == []
    assert [sale for sale in unpaid if endings[sale] != ("cancelled", 2, CANCELLED)] == []
    either = [("done", 3, DONE), ("cancelled", 3, REFUNDED)]
    assert [sale for sale in racing if endings[sale] not in either] == []
    assert (count(site, "eventbus_keptevent"), site.stored()) == (0, [])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["database", "nats"])
def test_sagas_run_on_the_other_brokers(site, request, kind):
    site.broker_url = "database://" if kind == "database" else request.getfixturevalue(kind).url
    install(site)
    if kind == "nats":
        site.run("eventbus", "topics", "apply")
    publish(site, [sent("a"), taken("a"), placed("a"), placed("b", patience=1)])

    consumer = site.consume()

    consumer.wait_until(lambda: effects(site) == {"a": DONE, "b": CANCELLED})


@pytest.mark.slow
def test_an_operator_follows_a_checkout_and_discards_an_unmatched_event(site, kafka):
    install(site, admin=True)
    create_topics(site, kafka)
    publish(site, [placed(SCRIPT), sent(SCRIPT), placed("late", patience=0)])
    site.consume()
    with chromium() as browser:
        admin = Admin(site, browser)
        page = admin.console("operator")
        page.get_by_role("link", name="Sagas").click()
        expect(page.locator("[data-state=cancelled]")).to_contain_text("late")
        expect(page.locator(".eb-diagram")).to_contain_text("unpaid")
        expect(page.locator(".eb-note.eb-warn")).to_contain_text("1 unmatched event")
        page.get_by_role("link", name=SCRIPT).click()
        expect(page.locator("#eb-state")).to_contain_text("Due in")
        expect(page.locator("#eb-kept")).to_contain_text("Unmatched")

        viewer = admin.console("viewer")
        viewer.set_viewport_size({"width": 320, "height": 700})
        sagas = page.url.partition("shop.checkout")[0]
        for address in (sagas, f"{sagas}shop.checkout/", f"{sagas}shop.checkout/early/", page.url):
            viewer.goto(address)
            assert viewer.evaluate("document.documentElement.scrollWidth") == 320
            expect(viewer.get_by_role("link", name="Discard")).to_have_count(0)
        expect(viewer.locator("#eb-fields")).to_contain_text("need the permission")

        page.get_by_role("link", name="Discard").click()
        page.get_by_role("button", name="Discard").click()
        expect(page.locator("#eb-history")).to_contain_text("Discarded")
        publish(site, [taken(SCRIPT)])
        expect(page.locator("h1 .eb-status")).to_have_text("shipping")
        page.locator(".eb-head").get_by_role("link", name="Timeline").click()
        expect(page.locator("input[name=q]")).to_have_value(SCRIPT)
    assert admin.mishaps == []
