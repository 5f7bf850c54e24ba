"""A subscriber named "shop" with its monitor, running in this process, and users of the admin."""

import io
import json
import re
import threading
import uuid
from html import unescape

import pytest
from django.contrib.auth.models import Permission, User
from django.core.management import call_command
from django.test import Client

from eventbus import Envelope, RetryAfter, Subscriber
from eventbus.brokers import broker_for
from eventbus.brokers.base import OutgoingRecord, TopicSpec
from eventbus.conf import get_connection
from eventbus.consumer.service import SubscriberService
from eventbus.operations.health.gathering import subscriber_snapshots
from eventbus.operations.health.rules import health_of
from eventbus.operations.health.subscribers import subscriber_named
from eventbus.operations.reporting import monitor as monitoring
from eventbus.operations.reporting import reports
from tests.waiting import wait_until

CONSOLE = "/admin/eventbus/console/"


class Shop:
    """Its handler notes (order, step), waits while the order is `slow`, and fails if `failing`."""

    def __init__(self, settings):
        self.seen = []
        self.slow = set()
        self.failing = set()
        self._settings = settings
        self._running = []
        self._namespace = f"t{uuid.uuid4().hex[:10]}"
        self.topic = f"{self._namespace}.order"
        self.group = f"{self._namespace}.site.shop"
        self.connect(f"memory://{self._namespace}")

    def connect(self, url, **more):
        own = {"SERVICE": "site", "NAMESPACE": self._namespace, "COMMIT_INTERVAL": 0.05}
        own["OUTBOX_DATABASES"] = ["default"]
        self._settings.EVENTBUS = {"default": {"URL": url, "DRAIN_TIMEOUT": 0.5, **own, **more}}

    def declare(self, partitions=1, handler=None, handler_options=None, **options):
        def work(envelope: Envelope[dict]):
            self.hold(envelope.aggregate_id)
            if envelope.aggregate_id in self.failing:
                raise RetryAfter(600)
            self.seen.append((envelope.aggregate_id, envelope.event["step"]))

        declare = Subscriber("shop", **options).handler(
            "order", name="work", **handler_options or {}
        )
        declare(handler or work)
        if partitions:
            self.create_topic(partitions)

    def hold(self, order):
        wait_until(lambda: order not in self.slow, 300)

    def create_topic(self, partitions=1, **config):
        self.admin.create_topic(
            TopicSpec(name=self.topic, partitions=partitions, config=config), 60
        )

    @property
    def admin(self):
        return broker_for(get_connection()).admin()

    def send(self, order, *steps, partition=0, tenant=None, **data):
        self._produce([self._event(order, step, partition, tenant, data) for step in steps])

    def send_many(self, orders, tenant=None):
        self._produce([self._event(order, 0, 0, tenant, {}) for order in orders])

    def send_raw(self, key, value, headers=(), partition=0):
        self._produce([OutgoingRecord(self.topic, key, value, headers, partition=partition)])

    def _event(self, order, step, partition, tenant, data):
        attributes = {"specversion": "1.0", "type": "order.stepped", "source": "/tests"}
        attributes["id"] = f"e{step}-{uuid.uuid4().hex}"
        headers = [(f"ce_{name}", text.encode()) for name, text in attributes.items()]
        if tenant is not None:
            headers.append(("tenant", tenant.encode()))
        value = json.dumps({"step": step, **data}).encode()
        return OutgoingRecord(self.topic, order.encode(), value, headers, partition=partition)

    def _produce(self, records):
        errors, producer = [], broker_for(get_connection()).producer()
        for record in records:
            producer.send(record, errors.append)
        producer.flush(60)
        producer.close()
        assert errors == [None] * len(records)

    def start(self):
        subscriber = SubscriberService(subscriber_named("shop"))
        for service in (subscriber, monitoring.Monitor([subscriber])):
            self._running.append((service, threading.Thread(target=service.run, daemon=True)))
        for _, thread in self._running:
            thread.start()
        self.wait(lambda snapshot: snapshot.owned)

    def stop(self):
        self.slow.clear()
        for service, _ in self._running:
            service.stop()
        while self._running:
            self._running.pop()[1].join(60)

    def settle(self):
        """As `consume --until-idle` does."""
        wait_until(lambda: all(service.is_idle() for service, _ in self._running * 2))

    @property
    def snapshot(self):
        return subscriber_snapshots([subscriber_named("shop")], 60)[0]

    def wait(self, condition):
        def look():
            return condition(snapshot := self.snapshot) and snapshot

        return wait_until(look, message=lambda: repr(self.snapshot), interval=0.1)

    def wait_for_status(self, status):
        return health_of(self.wait(lambda snapshot: health_of(snapshot).status == status))

    def wait_until_paused(self, *numbers):
        self.wait(
            lambda s: tuple(sorted(h.number for h in s.owned.values() if h.paused)) == numbers
        )

    def command(self, *arguments):
        call_command("eventbus", *map(str, arguments), stdout=(out := io.StringIO()))
        return out.getvalue().strip()

    def lag(self, *fields):
        fields = fields or ("committed", "end", "lag", "status")
        return [tuple(map(row.get, fields)) for row in json.loads(self.command("lag", "--json"))]


@pytest.fixture
def shop(settings, transactional_db, only_own_declarations, monkeypatch):
    monkeypatch.setattr(monitoring, "_POLL_EVERY", 0.1)
    monkeypatch.setattr(reports, "REPORT_EVERY", 0.2)
    yield (shop := Shop(settings))
    shop.stop()


@pytest.fixture
def staff(transactional_db):
    """`staff("view_console")` is a client logged in with just those permissions."""

    def log_in(*codenames, **options):
        user = User.objects.create_user(f"user{User.objects.count()}", is_staff=True)
        user.user_permissions.set(Permission.objects.get(codename=each) for each in codenames)
        client = Client(**options)
        client.force_login(user)
        return client

    return log_in


@pytest.fixture
def operator(staff):
    return staff("view_console", "view_payloads", "operate")


def text_of(response):
    assert response.status_code == 200
    html = response.content.decode().replace("<wbr>", "").replace("\N{WORD JOINER}", "")
    return " ".join(unescape(re.sub(r"<[^>]*>", " ", html)).split())


def confirm(client, address, shown=None):
    """Posts a confirmation page's form, and returns the text of the page that follows."""
    html = (shown or client.get(address)).content.decode()
    fields = re.findall(r'<input type="hidden" name="(\w+)" value="([^"]*)"', html)
    return text_of(client.post(address, dict(fields), follow=True))
