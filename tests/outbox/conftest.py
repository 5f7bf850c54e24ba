import json
import sys
import threading
import uuid
from collections import defaultdict
from datetime import UTC, datetime

import pytest
from django.db import connections

from eventbus import clock
from eventbus.brokers import broker_for
from eventbus.brokers.base import OutgoingRecord
from eventbus.conf import get_connection
from eventbus.outbox.relay import Relay
from tests.conftest import TEST_DATABASE
from tests.waiting import wait_until

with_a_database_server = pytest.mark.usefixtures("database_server")


class Site:
    """A namespace of its own on one broker, for this process and those that it starts."""

    def __init__(self, settings, spawn, url):
        self._settings, self._spawn = settings, spawn
        self.namespace = f"t{uuid.uuid4().hex[:10]}"
        settings.EVENTBUS = {"default": {"SERVICE": "shop", "NAMESPACE": self.namespace}}
        self.configure(URL=url)

    def configure(self, **options):
        self._settings.EVENTBUS = {"default": {**self._settings.EVENTBUS["default"], **options}}

    @property
    def connection(self):
        return get_connection()

    @property
    def admin(self):
        return broker_for(self.connection).admin()

    def topic(self, name):
        return f"{self.namespace}.{name}"

    def drain(self, database=None):
        return Relay(self.connection, database).drain()

    def records(self, topic="walk"):
        return self.admin.read(self.admin.offset_ranges([self.topic(topic)], 30), 30)

    def numbers(self, topic="walk"):
        """{walker: the numbers of its events, in the topic's order}"""
        found = defaultdict(list)
        for record in self.records(topic):
            event = json.loads(record.value)
            found[event["walker"]].append(event["number"])
        return dict(found)

    def await_numbers(self, expected, topic="walk"):
        wait_until(
            lambda: self.numbers(topic) == expected,
            message=lambda: f"the topic has {self.numbers(topic)}",
            interval=0.1,
        )

    def write(self, topic, *pairs, partition=0):
        """Writes (key, value) pairs as another program would."""
        producer, reports = broker_for(self.connection).producer(), []
        for key, value in pairs:
            record = OutgoingRecord(self.topic(topic), key, value, partition=partition)
            producer.send(record, reports.append)
        producer.flush(30)
        producer.close()
        assert reports == [None] * len(pairs)

    def python(self, *arguments, database=None, **options):
        """`database` is a proxy to reach it by. Other keywords go into EVENTBUS["default"]."""
        names = ("ENGINE", "NAME", "USER", "PASSWORD", "HOST", "PORT", "OPTIONS")
        settings = {name: connections["default"].settings_dict[name] for name in names}
        if database is not None:
            settings |= {"HOST": database.host, "PORT": database.port}
        environment = {
            "DJANGO_SETTINGS_MODULE": "tests.outbox.settings",
            "TEST_DATABASES": json.dumps({"default": settings}),
            "TEST_EVENTBUS": json.dumps({"default": self._settings.EVENTBUS["default"] | options}),
        }
        return self._spawn([sys.executable, *arguments], env=environment)

    def command(self, *words, **options):
        return self.python("-m", "django", "eventbus", *words, **options)


@pytest.fixture
def memory(settings, spawn):
    return Site(settings, spawn, f"memory://{uuid.uuid4().hex}")


@pytest.fixture
def site(settings, spawn, kafka):
    """On Kafka, with the topic of `Step`."""
    site = Site(settings, spawn, kafka.url)
    kafka.create_topic(site.topic("walk"), partitions=3)
    return site


@pytest.fixture
def database_server(request):
    """The server of Django's test databases. SQLite has neither row locks nor sockets."""
    if TEST_DATABASE == "sqlite":
        pytest.skip("needs a database server: EVENTBUS_TEST_DATABASE is sqlite")
    return request.getfixturevalue(TEST_DATABASE)


@pytest.fixture
def database_proxy(database_server, proxy_to):
    return proxy_to(database_server)


@pytest.fixture
def serve():
    """`serve(service)` runs it on a thread until the test ends."""
    running = []

    def start(service):
        def run():
            try:
                service.run()
            finally:
                connections.close_all()

        running.append((service, threading.Thread(target=run, daemon=True)))
        running[-1][1].start()
        return service

    yield start
    for service, _ in running:
        service.stop()
    for service, thread in running:
        thread.join(60)
        assert not thread.is_alive(), f"{service.name} did not stop"


class FakeClock:
    time = datetime(2030, 1, 1, 12, tzinfo=UTC)

    def advance(self, delta):
        self.time += delta


@pytest.fixture
def fake_clock(monkeypatch):
    fake = FakeClock()
    monkeypatch.setattr(clock, "now", lambda: fake.time)
    return fake
