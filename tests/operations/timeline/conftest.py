"""A project with the journal on, whose services run on threads of this process."""

import io
import json
import textwrap
import threading
import uuid

import pytest
from django.core.management import call_command
from django.db import connections

from eventbus.brokers import broker_for
from eventbus.brokers.base import OutgoingRecord, TopicSpec
from eventbus.consumer import journal as recording
from eventbus.consumer.config import subscriber_configs
from eventbus.consumer.service import SubscriberService
from eventbus.operations.reporting.monitor import Monitor
from eventbus.outbox.relay import Relay
from eventbus.scheduler.service import Scheduler
from eventbus.store.journal import writer
from tests.outbox.conftest import Site
from tests.waiting import wait_until

MORE_EVENTS = """
import asyncio, threading, time
from concurrent.futures import Future
from datetime import timedelta

class Shipped(Event, aggregate="shipment", key="shipment_id", name="shipment.sent"):
    shipment_id: str

gate = threading.Event()
calls = []
QUICKLY = RetryPolicy(attempts=3, delay=0.01, detect_outages=False)
"""


class JournaledSite(Site):
    """The events are `Placed` and `Paid` of tests/declaring.py, and `Shipped`."""

    def __init__(self, settings, declare, url):
        super().__init__(settings, None, url)
        self.configure(JOURNAL_DAYS=7, COMMIT_INTERVAL=0.02, DRAIN_TIMEOUT=1, RELAY_POLL=0.05)
        self.configure(OUTBOX_DATABASES=["default"])
        self._declare = declare
        self._running = []
        self.module = None

    def declare(self, source=""):
        self.module = self._declare(MORE_EVENTS + textwrap.dedent(source))
        self.declare_topics()
        return self.module

    def declare_topics(self):
        if broker_for(self.connection).capabilities.manages_topics:
            for name in ("order", "shipment"):
                self.admin.create_topic(TopicSpec(name=self.topic(name), partitions=1), 60)

    def start(self, *, subscribers=True, relay=True, scheduler=False, monitor=False):
        services = [SubscriberService(each) for each in subscriber_configs() if subscribers]
        services += [Monitor(list(services))] if monitor else []
        services += [Relay(self.connection)] if relay else []
        services += [Scheduler(self.connection)] if scheduler else []
        for service in services:
            thread = threading.Thread(target=_run, args=[service], daemon=True)
            self._running.append((service, thread))
            thread.start()

    def stop(self):
        if self.module:
            self.module.gate.set()
        for service, _ in self._running:
            service.stop()
        while self._running:
            self._running.pop()[1].join(60)

    def run_until_idle(self, **which):
        self.start(**which)
        wait_until(lambda: all(service.is_idle() for service, _ in self._running * 2))
        self.stop()

    def send(self, key, id, type="order.placed", **attributes):
        """Writes a CloudEvent of an order, as another service would."""
        named = {"specversion": "1.0", "source": "crm", "type": type, "id": id, **attributes}
        headers = [(f"ce_{name}", text.encode()) for name, text in named.items()]
        self.send_raw(key.encode(), json.dumps({"order_id": key}).encode(), headers)

    def send_raw(self, key, value, headers=()):
        producer, reports = broker_for(self.connection).producer(), []
        producer.send(OutgoingRecord(self.topic("order"), key, value, headers), reports.append)
        producer.flush(60)
        producer.close()
        assert reports == [None]

    def command(self, *words):
        """Returns its stdout, and leaves its stderr in `self.stderr`."""
        out, err = io.StringIO(), io.StringIO()
        call_command("eventbus", *map(str, words), stdout=out, stderr=err)
        self.stderr = err.getvalue()
        return out.getvalue()

    def trace(self, *words):
        return json.loads(self.command("trace", *words, "--json"))

    def outcomes(self, id="o-1"):
        """(event type, handler, outcome, attempts) of each delivery in the order's story."""
        return [
            (
                event["type"],
                each["handler"].removeprefix("shop."),
                each["outcome"],
                each["attempts"],
            )
            for event in self.trace("order", id)
            for each in event["deliveries"]
        ]

    def await_outcomes(self, *expected, id="o-1"):
        wait_until(
            lambda: self.outcomes(id) == [*expected],
            message=lambda: f"the story has {self.outcomes(id)}",
            interval=0.1,
        )


def _run(service):
    try:
        service.run()
    finally:
        connections.close_all()


@pytest.fixture
def broker_url():
    return f"memory://{uuid.uuid4().hex}"


@pytest.fixture
def site(settings, transactional_db, declare, broker_url, monkeypatch):
    monkeypatch.setattr(writer, "_WRITE_EVERY", 0.05)
    monkeypatch.setattr(recording, "_LOOK_EVERY", 0.05)
    # So that a busy machine does not cut short the reading of schedules.
    monkeypatch.setattr("eventbus.admin.timeline._SCHEDULES_TIMEOUT", 60)
    monkeypatch.setattr("eventbus.admin.pending_schedules._TIMEOUT", 60)
    yield (site := JournaledSite(settings, declare, broker_url))
    site.stop()
