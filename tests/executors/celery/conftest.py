import contextlib
import importlib
import itertools
import json
import sys
import uuid

import msgspec
import pytest
from celery import Celery

from eventbus.conf import Connection
from eventbus.core.records import Partition, Record
from eventbus.core.work import Delivery, Outcome, Progress, Run
from eventbus.declare.registry import subscribed_handlers
from eventbus.executors.celery.executor import CeleryExecutor
from eventbus.formats.base import Message
from tests.executors.celery.site.app import app
from tests.executors.celery.site.journal import Journal
from tests.isolating import isolated_declarations
from tests.services import Redis
from tests.spawning import Process
from tests.waiting import wait_until

SITE = "tests.executors.celery.site"
JOBS = Partition("job", 0)
LEASE = 2.0
_numbers = itertools.count(1)


def delivery(handler, key, number=1, *, partition=0, attempt=1, **fields):
    value = msgspec.json.encode({"key": key, "number": number, **fields})
    record = Record("job", partition, number, key.encode(), value, [("tenant", b"acme")])
    message = Message("depot.job", key, value, f"{key}-{number}", "tests")
    return Delivery(handler, key, record, message, attempt=attempt)


def logged(caplog, text):
    return [message for message in caplog.messages if text in message]


class Consumer:
    """An executor, and all that it has reported."""

    def __init__(self, handlers, connection, group):
        self.reports = []
        self.executor = CeleryExecutor(handlers, connection, group, self.reports.append)

    def submit(self, *deliveries):
        run = Run(next(_numbers), deliveries[0].handler, list(deliveries))
        self.executor.submit([run])
        return run

    def send(self, *arguments, **fields):
        return self.submit(delivery(*arguments, **fields))

    def task_id(self, run):
        return wait_until(lambda: self.executor.task_id(run))

    def outcomes(self, run):
        return [r for r in self.reports if isinstance(r, Outcome) and r.run is run]

    def outcome(self, run):
        (outcome,) = wait_until(lambda: self.outcomes(run), message="the run has no outcome")
        return outcome

    def result(self, run):
        """How many deliveries were done, and the kind of failure."""
        outcome = self.outcome(run)
        return outcome.done, outcome.failure and outcome.failure.kind

    def handle(self, *arguments):
        """As the runtime does: claims again and sends again, for as long as a run is given back."""

        def done():
            if self.executor.fence.fenced_out():
                self.claim()
            count, failure = self.result(self.send(*arguments))
            assert failure is None
            return count

        wait_until(done)

    def trouble(self):
        if (line := self.executor.trouble()) is None:
            return None
        assert line.startswith("cannot run its Celery tasks: ")
        return line.partition(": ")[2]

    def hung(self):
        return [r.run for r in self.reports if isinstance(r, Progress) and r.hung]

    def claim(self, partition=JOBS):
        """As the runtime does: again, for as long as it raises."""

        def claimed():
            with contextlib.suppress(Exception):
                return [self.executor.fence.claim_all([partition])[partition]]

        return wait_until(claimed, interval=0.1)[0]

    def still_running(self, *lanes):
        return self.executor.fence.still_running({JOBS: set(lanes)})[JOBS]


class Site:
    """A broker, its workers, and consumers of one group."""

    def __init__(self, handlers, broker_url, folder, fence_url=None, transport_options=None):
        self.handlers, self.broker_url, self.fence_url = handlers, broker_url, fence_url
        self.transport_options = transport_options or {}
        self.journal = Journal(folder)
        self.namespace = f"n{uuid.uuid4().hex[:8]}"
        self.group = "depot"
        self.stack = contextlib.ExitStack()
        self.env = {
            "DJANGO_SETTINGS_MODULE": f"{SITE}.settings",
            "CELERY_BROKER_URL": broker_url,
            "TRANSPORT_OPTIONS": json.dumps(self.transport_options),
            "FENCE_URL": fence_url,
            "NAMESPACE": self.namespace,
            "JOURNAL": folder,
        }

    def worker(self, *options, **env):
        quick = ["--without-mingle", "--without-gossip", "--without-heartbeat"]
        command = ["celery", "-A", f"{SITE}.app", "worker", "-l", "info", "-Q", "celery,side"]
        command = [sys.executable, "-m", *command, "-c", "2", *quick, *options]
        log = self.journal.folder / f"{next(_numbers)}.log"
        worker = self.stack.enter_context(Process(command, log, env={**self.env, **env}))
        worker.wait_for_line(" ready.")
        return worker

    def consumer(self, lease=LEASE, claim=True):
        app.conf.broker_url = self.broker_url
        app.conf.broker_transport_options = self.transport_options
        connection = Connection(
            alias="default",
            url="memory://",
            service="depot",
            namespace=self.namespace,
            redis_url=self.fence_url,
            celery_lease=lease,
        )
        consumer = Consumer(self.handlers, connection, self.group)
        self.stack.callback(consumer.executor.close)
        if claim:
            consumer.claim()
        return consumer

    @property
    def celery(self):
        """A client of this site's broker: an app keeps its first connections for ever."""
        return self.stack.enter_context(
            Celery(broker=self.broker_url, set_as_current=False, fixups=[])
        )

    def started(self, key, count=1):
        return wait_until(lambda: self.journal.entries(key, "start")[count - 1 :])[0]


@pytest.fixture(scope="session")
def handlers():
    with isolated_declarations():
        importlib.import_module(f"{SITE}.handlers")
        return subscribed_handlers()["depot"]


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr("eventbus.executors.celery.claims.RECOVERY_WAIT", 0.05)
    monkeypatch.delenv("CELERY_BROKER_URL", raising=False)


@pytest.fixture
def make_site(handlers, tmp_path):
    with contextlib.ExitStack() as stack:

        def make(broker_url, fence_url=None, transport_options=None):
            site = Site(handlers, broker_url, tmp_path, fence_url, transport_options)
            stack.enter_context(site.stack)
            return site

        yield make


@pytest.fixture
def redis(start_service):
    return start_service(Redis(persistent=False))


@pytest.fixture
def site(redis, make_site):
    """With no worker yet."""
    return make_site(redis.url)


@pytest.fixture(scope="module")
def _with_worker(handlers, start_module_service, tmp_path_factory):
    redis = start_module_service(Redis(persistent=False))
    site = Site(handlers, redis.url, tmp_path_factory.mktemp("site"))
    with site.stack:
        site.redis, site.main_worker = redis, site.worker(OLDER_CODE=1)
        yield site


@pytest.fixture
def with_worker(_with_worker):
    """With a worker of two processes that the module shares, and a group of the test's own."""
    _with_worker.group = f"depot{next(_numbers)}"
    with contextlib.ExitStack() as _with_worker.stack:
        yield _with_worker
    print(_with_worker.main_worker.describe())
    assert "Signal handler" not in _with_worker.main_worker.output
