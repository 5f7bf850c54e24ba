"""The real runtime, threads and all, on the in-memory broker."""

import threading
import uuid

import pytest

from eventbus import Event, Subscriber
from eventbus.brokers import broker_for
from eventbus.brokers.base import OutgoingRecord, TopicSpec
from eventbus.conf import get_connection
from eventbus.consumer.config import subscriber_configs
from eventbus.consumer.service import SubscriberService
from tests.isolating import isolated_declarations
from tests.waiting import wait_until


class Tick(Event, aggregate="clock", key="clock", name="clock.ticked"):
    clock: str
    number: int = 0


class Rig:
    def __init__(self, settings):
        self._settings = settings
        self._base = {
            "URL": f"memory://{uuid.uuid4().hex}",
            "SERVICE": "t",
            "COMMIT_INTERVAL": 0.02,
        }
        self._running = []
        self.configure()
        self.broker.admin().create_topic(TopicSpec(name="clock", partitions=1), 5)

    def configure(self, **more):
        self._settings.EVENTBUS = {"default": {"DRAIN_TIMEOUT": 1, **self._base, **more}}

    @property
    def broker(self):
        return broker_for(get_connection())

    def handler(self, *, subscriber=None, **options):
        if not hasattr(self, "subscriber"):
            self.subscriber = Subscriber("s", **(subscriber or {}))
        return self.subscriber.handler("clock", **options)

    def send(self, clock, number=0, *, id=None, source="/here", partition=None, **headers):
        attributes = {"specversion": "1.0", "type": "clock.ticked", "source": source, **headers}
        attributes["id"] = id or uuid.uuid4().hex
        value = f'{{"clock": "{clock}", "number": {number}}}'.encode()
        pairs = [(f"ce_{name}", text.encode()) for name, text in attributes.items()]
        producer = self.broker.producer()
        record = OutgoingRecord("clock", clock.encode(), value, pairs, partition=partition)
        producer.send(record, lambda error: None)
        producer.flush(5)

    def start(self, *names):
        """Starts these subscribers, or all. `service` is the last of them."""
        for service in [SubscriberService(config) for config in subscriber_configs(names)]:
            self.service = service
            thread = threading.Thread(target=service.run, daemon=True)
            thread.start()
            self._running.append((service, thread))

    def settle(self):
        if not self._running:
            self.start()
        wait_until(self.service.is_idle, message="the subscriber is still busy")

    def committed(self):
        return self.service.positions()[0].committed

    def stop(self):
        while self._running:
            service, thread = self._running.pop()
            service.stop()
            thread.join(60)


@pytest.fixture
def rig(settings, transactional_db):
    with isolated_declarations():
        made = Rig(settings)
        yield made
        made.stop()
