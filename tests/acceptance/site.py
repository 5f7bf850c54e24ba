"""A small Django project in a temporary folder, run as real processes."""

import json
import sys
import textwrap
import uuid
from collections import defaultdict
from typing import NamedTuple

from confluent_kafka import Producer

from tests.services import MariaDB, Postgres
from tests.spawning import ROOT

HANDLERS = """\
import asyncio, os, signal, time
from concurrent.futures import Future, ThreadPoolExecutor
from celery import shared_task
from django.db import connection
from eventbus import Envelope, GiveUp, Record, RetryAfter, RetryPolicy, Subscriber, handler
from tests.acceptance.probe import OrderEvent, Stepped, is_open, note, wait_for
"""
SETTINGS = """\
import dj_database_url
from celery import Celery
from tests.settings import *

INSTALLED_APPS = [*{apps!r}, "eventbus", "shop"]
# The variables let one process go through a proxy.
DATABASES = {{"default": dj_database_url.parse(os.environ.get("SITE_DATABASE", {database!r}))}}
EVENTBUS = {{"default": {eventbus!r}}}
EVENTBUS["default"]["URL"] = os.environ.get("SITE_BROKER", EVENTBUS["default"]["URL"])

app = Celery(
    "shop", broker=os.environ.get("SITE_REDIS", {redis!r}), fixups=["celery.fixups.django:fixup"]
)
app.conf.update(
    task_default_queue={namespace!r},
    broker_transport_options={{"global_keyprefix": {namespace!r}}},
    worker_enable_remote_control=False,
)
app.set_default()
{more}
"""
ADMIN_APPS = [
    f"django.contrib.{name}"
    for name in ["admin", "auth", "contenttypes", "messages", "sessions", "staticfiles"]
]


class Note(NamedTuple):
    label: str
    order_id: str
    step: int
    pid: int


class Site:
    """One app, "shop", whose handlers take `Stepped` events of "order" (see probe.py).

    Topics, groups and Redis keys have a namespace of their own.
    """

    def __init__(self, folder, spawn, broker_url, database_url, redis_url=None, *, migrated=False):
        self.folder = folder
        self.namespace = f"t{uuid.uuid4().hex[:10]}"
        self.topic = f"{self.namespace}.order"
        self.broker_url = broker_url
        self.database_url = database_url
        self.redis_url = redis_url
        self.env = {}
        """For every process. SITE_PACKAGE names a folder with another version of eventbus."""
        self.log = None
        """The `DatabaseLog` to produce to, if the broker is the database."""
        self._spawn = spawn
        self._migrated = {database_url} if migrated else set()
        (folder / "shop").mkdir(parents=True)
        (folder / "shop" / "__init__.py").touch()
        (folder / "journal").touch()

    def group(self, subscriber="shop"):
        return f"{self.namespace}.site.{subscriber}"

    def install(self, handlers, *, settings="", admin=False, **eventbus):
        """Writes shop/handlers.py and the settings; keywords go into EVENTBUS["default"]."""
        defaults = {"URL": self.broker_url, "SERVICE": "site", "NAMESPACE": self.namespace}
        defaults["COMMIT_INTERVAL"] = 0.1
        if self.broker_url.startswith(("kafka", "database")):
            defaults["OPTIONS"] = {"session.timeout.ms": 6000, "heartbeat.interval.ms": 200}
        text = SETTINGS.format(
            apps=ADMIN_APPS if admin else [],
            database=self.database_url,
            eventbus=defaults | eventbus,
            redis=self.redis_url or "memory://",
            namespace=self.namespace,
            more=("" if admin else "ROOT_URLCONF = None\n") + textwrap.dedent(settings),
        )
        (self.folder / "settings.py").write_text(text)
        (self.folder / "shop" / "handlers.py").write_text(HANDLERS + textwrap.dedent(handlers))
        if admin or self.database_url not in self._migrated:
            self.run("migrate", "--run-syncdb", "--skip-checks")
            self._migrated.add(self.database_url)

    # Processes

    def python(self, *arguments, env=None):
        env = self.env | (env or {})
        variables = {
            "DJANGO_SETTINGS_MODULE": "settings",
            "PYTHONPATH": f"{self.folder}:{env.get('SITE_PACKAGE', ROOT)}:{ROOT}",
            "SITE_FOLDER": self.folder,
            **env,
        }
        # Rewritten within a second and at the same size, a file would pass for its cached copy.
        for cached in self.folder.rglob("*.pyc"):
            cached.unlink(missing_ok=True)
        return self._spawn([sys.executable, *arguments], env=variables, cwd=self.folder)

    def start(self, *arguments, env=None):
        return self.python("-m", "django", *arguments, env=env)

    def run(self, *arguments, status=0, timeout=120):
        """Runs a management command to its end, and returns its output."""
        process = self.start(*arguments)
        assert process.wait(timeout) == status, process.describe()
        return process.output

    def consume(self, *arguments, env=None):
        return self.start("consume", *arguments, env=env)

    def worker(self, *arguments, env=None):
        quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
        command = ["-m", "celery", "-A", "settings", "worker", "-c", "2", "-l", "warning", *quiet]
        return self.python(*command, *arguments, env={"C_FORCE_ROOT": "1", **(env or {})})

    # Traffic

    def produce(self, steps, *, partition=-1):
        """Writes (order id, step) pairs as CloudEvents: to Kafka, with a plain producer."""
        self.produce_raw([cloud_event(*each) for each in steps], partition=partition)

    def produce_raw(self, records, *, partition=-1):
        """Writes (key, value, headers) triples."""
        if self.log is not None:
            self.log.produce(self.topic, records, partition)
            return
        errors = []
        producer = Producer(
            {
                "bootstrap.servers": self.broker_url.partition("://")[2],
                "enable.idempotence": True,
                "queue.buffering.max.messages": 0,
                "message.max.bytes": 10_000_000,
                "log_level": 2,
                "delivery.report.only.error": True,
                "on_delivery": lambda error, _: errors.append(error),
            }
        )
        for key, value, headers in records:
            producer.produce(self.topic, value, key, partition, headers=headers)
        assert (producer.flush(120), errors) == (0, [])

    # What happened

    def open(self, gate):
        (self.folder / f"gate-{gate}").touch()

    def close(self, gate):
        (self.folder / f"gate-{gate}").unlink()

    def notes(self, label=None):
        lines = (self.folder / "journal").read_text().split("\n")[:-1]
        fields = (line.split() for line in lines)
        return [Note(a, b, int(c), int(d)) for a, b, c, d in fields if label in (a, None)]

    def seen(self, label):
        """(order id, step) in the order noted."""
        return [(note.order_id, note.step) for note in self.notes(label)]

    def steps(self, label):
        """Each order's steps, in the order noted."""
        steps = defaultdict(list)
        for order_id, step in self.seen(label):
            steps[order_id].append(step)
        return dict(steps)

    def dead_letters(self):
        return json.loads(self.run("eventbus", "dead-letters", "list", "--json"))

    def sql(self, statement, *parameters):
        with self.connect() as connection, connection.cursor() as cursor:
            cursor.execute(statement, parameters or None)
            return list(cursor.fetchall()) if cursor.description else None

    def connect(self):
        """A connection to the site's database, in autocommit mode."""
        kind = MariaDB if self.database_url.startswith("mysql") else Postgres
        return kind.running_at(self.database_url).connect()

    def stored(self):
        """(aggregate id, offset, state) of each row, quicker than `dead_letters`."""
        return self.sql('SELECT aggregate_id, "offset", state FROM eventbus_deadletter ORDER BY 2')


def cloud_event(order_id, step):
    """(key, value, headers)"""
    attributes = {"specversion": "1.0", "source": "/tests", "type": "order.stepped"}
    attributes["id"] = f"{order_id}-{step}"
    headers = [(f"ce_{name}", value.encode()) for name, value in attributes.items()]
    value = json.dumps({"order_id": order_id, "step": step}).encode()
    return order_id.encode(), value, [*headers, ("content-type", b"application/json")]


def interleaved(orders, steps):
    return [(f"o-{order}", step) for step in range(steps) for order in range(orders)]


def in_sequence(orders, steps):
    """What `Site.steps` gives when `interleaved` was handled exactly once, in order."""
    return {f"o-{order}": list(range(steps)) for order in range(orders)}


def assert_at_least_once_in_order(found, orders, steps):
    """A crash may send an order back to an earlier step, but never past one."""
    assert found.keys() == in_sequence(orders, steps).keys()
    for order_id, seen in found.items():
        skips = [(a, b) for a, b in zip([-1, *seen], seen, strict=False) if b > a + 1]
        assert (skips, seen[-1]) == ([], steps - 1), (order_id, seen)
