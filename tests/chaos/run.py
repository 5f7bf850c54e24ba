"""Two consumers and a Celery worker, and the faults that strike them while events flow."""

import contextlib
import itertools
import random
import signal
import time
import zlib
from collections import Counter
from functools import cached_property

from msgspec.msgpack import encode as pack

from tests.acceptance.brokers import database_log
from tests.acceptance.site import Site, cloud_event, interleaved
from tests.chaos.audit import DEDUPLICATED, ORDERS, PLAIN, audit
from tests.released import install_release
from tests.services.proxy import Proxy
from tests.waiting import wait_until

PARTITIONS = 4
HANDLERS = """
    retry = RetryPolicy(attempts=30, delay=0.1, max_delay=1)
    journal = os.open("begins", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def write(subscriber, events):
        rows = ", ".join(["(%s, %s, %s)"] * len(events))
        values = [value for e in events for value in (subscriber, e.order_id, e.step)]
        with connection.cursor() as cursor:
            cursor.execute(f"INSERT INTO effect (subscriber, order_id, step) VALUES {rows}", values)

    def begin(at, subscriber, events):
        lines = (f"{at} {subscriber} {e.order_id} {e.step} {os.getpid()}\\n" for e in events)
        os.write(journal, "".join(lines).encode())

    @Subscriber("single", concurrency=4).handler("order", dedupe=True, retry=retry)
    def single(event: Stepped):
        write("single", [event])

    @Subscriber("batch", concurrency=2).handler("order", dedupe=True, retry=retry, batch=100)
    def batch(events: list[Stepped]):
        write("batch", events)

    @Subscriber("celery").handler("order", dedupe=True, retry=retry, batch=20)
    @shared_task
    def task(events: list[Stepped]):
        write("celery", events)

    threads = Subscriber("thread", concurrency=8)

    @threads.handler("order")
    def thread(event: Stepped):
        begin(time.monotonic_ns(), "thread", [event])
        time.sleep(0.005)
        # A few events fail once for good, so that stored rows and replays meet the faults too.
        if len(event.order_id) == 3 and event.step % 7 == 3:
            if not os.path.exists(mark := f"failed-{event.order_id}-{event.step}"):
                open(mark, "w").close()
                raise GiveUp("once")

    if "SECOND_VERSION" in os.environ:
        @threads.handler("order")
        def added(event: Stepped): ...

    @Subscriber("coroutine", async_concurrency=20).handler("order")
    async def coroutine(event: Stepped):
        begin(time.monotonic_ns(), "coroutine", [event])
        await asyncio.sleep(0.01)

    @Subscriber("task").handler("order", retry=retry, batch=50)
    @shared_task
    def plain_task(events: list[Stepped]):
        begin(time.monotonic_ns(), "task", events)
"""
INTO_THE_OUTBOX = """
    INSERT INTO eventbus_outboxrow (channel, lane, topic, key, value, headers, event_id,
        version, state, event_type, created_at, attempts, error, refused)
    VALUES (%s, %s, %s, %s, %s, %s, %s, 1, 0, 'order.stepped', now(), 0, '', false)
"""
ALL = DEDUPLICATED + PLAIN
IN_PROCESS = ("single", "batch", "thread", "coroutine")
WITHOUT_QUERIES = ("thread", "coroutine")

# Consumers are the likeliest to die in real life too.
KILLS = ("consumer", "consumer", "consumer, gently", "worker", "redis", "postgres", "kafka")
LASTING = {
    "frozen consumer": ALL,
    "frozen worker": IN_PROCESS,
    "silent kafka": ALL,
    "silent postgres": WITHOUT_QUERIES,
    "silent redis": IN_PROCESS,
    "slow kafka": ALL,
    "slow postgres": ALL,
    "slow redis": ALL,
    "locked deadletter": ALL,
    "locked ownership": ALL,
    "locked inboxentry": PLAIN,
    "deploy": ALL,
    "rollback": ALL,
}
"""Each fault that lasts, and the subscribers whose other aggregates must go on meanwhile."""


def on_the_database(faults):
    """Those that can strike when the log is in PostgreSQL.

    The last release has no such broker, so there is no rollback to it.
    """
    return [each for each in faults if "kafka" not in each and each != "rollback"]


class Member:
    """A consumer. For faults of the network, it reaches each server through a proxy of its own."""

    def __init__(self, site):
        self._site = site
        self._env = {}

    def use_proxies(self, servers, stack):
        self.links = {
            name: stack.enter_context(contextlib.closing(Proxy(server, record=False)))
            for name, server in servers.items()
        }
        self._env = {
            "SITE_BROKER": self.links["kafka"].url if "kafka" in self.links else "database://",
            "SITE_REDIS": self.links["redis"].url,
            "SITE_DATABASE": self.links["postgres"].through(self._site.database_url),
        }

    def start(self, version):
        self.process = self._site.consume(env=self._env | version)


class Chaos:
    """With None for `kafka`, the broker is the database, and events go through the outbox."""

    def __init__(self, folder, spawn, kafka, redis, postgres, *, seed, say=lambda line: None):
        database_url, self._stack = postgres.create_database(), contextlib.ExitStack()
        self.broker = kafka or self._stack.enter_context(database_log(database_url))
        self.site = site = Site(folder, spawn, self.broker.url, database_url, redis.url)
        self.servers = {"redis": redis, "postgres": postgres}
        if kafka:
            self.servers["kafka"] = kafka
        else:
            site.log = self.broker
        self.faults = Counter()
        self._random = random.Random(seed)
        self._say = say
        self._probes = itertools.count()
        self._version = {}
        self.broker.create_topic(site.topic, partitions=PARTITIONS)
        site.install(
            HANDLERS,
            settings="app.conf.broker_connection_max_retries = None",
            CELERY_LEASE=3,
            DRAIN_TIMEOUT=3,
            OPTIONS={"session.timeout.ms": 3000, "heartbeat.interval.ms": 300},
            RELAY_LEASE=3,
        )
        site.sql(
            "CREATE TABLE effect (id serial PRIMARY KEY, subscriber text, order_id text, step int)"
        )
        (folder / "begins").touch()

    def run(self, events, faults):
        """Each fault strikes while a fresh share of the events is being handled."""
        site, steps = self.site, events // ORDERS
        traffic = interleaved(ORDERS, steps)
        with self._stack as stack:
            self.members = [Member(site), Member(site)]
            for member in self.members:
                if any(fault in LASTING for fault in faults):
                    member.use_proxies(self.servers, stack)
                member.start(self._version)
            self.worker = site.worker()
            for number, fault in enumerate(faults):
                if fault in LASTING:
                    self._wait(self._both_are_working, "the group never settled")
                before = self._effects()
                first, end = (each * events // len(faults) for each in (number, number + 1))
                self._publish(traffic[first:end])
                self._wait(lambda before=before: self._effects() > before, "handling has stalled")
                time.sleep(self._random.uniform(0, 0.3))
                self._say(
                    f"{number + 1:3} of {len(faults)}: {fault}, at {self._effects():,} effects"
                )
                self._replay()
                self._strike(fault)
            # Only the second version can run what was stored for its added handler.
            if self.faults["deploy"] and not self._version:
                self._deploy({"SECOND_VERSION": "1"})
            self._wait(self._is_finished, "the backlog was never finished")
        effects = site.sql("SELECT subscriber, order_id, step FROM effect ORDER BY id")
        found = audit(effects, [each[:3] for each in self._begins()], steps, len(site.stored()))
        if site.log:
            # `dedupe` would hide an outbox row that had entered the log twice.
            query = "SELECT count(*) - count(DISTINCT value) FROM eventbus_logrecord"
            found.twice += site.sql(query)[0][0]
        return found

    def plan(self, kinds, count):
        """`count` faults, in shuffled rounds of one of each kind."""
        faults = []
        while len(faults) < count:
            faults += self._random.sample(kinds, len(kinds))
        return faults[:count]

    def _publish(self, steps):
        site = self.site
        if not site.log:
            site.produce(steps)
            return
        rows = [
            (
                f"{site.namespace}.default",
                zlib.crc32(key),
                site.topic,
                key,
                value,
                pack(headers),
                id,
            )
            for id, (key, value, headers) in ((f"{a}-{b}", cloud_event(a, b)) for a, b in steps)
        ]
        with site.connect() as connection, connection.cursor() as cursor:
            cursor.executemany(INTO_THE_OUTBOX, rows)

    def _strike(self, fault):
        self.faults[fault] += 1
        member = self._random.choice(self.members)
        if fault in LASTING:
            with self._lasting(*fault.partition(" ")[::2], member):
                probes = self._probe()
                message = f"other aggregates did not go on during: {fault}"
                self._wait(lambda: self._have_handled(LASTING[fault], probes), message)
        elif fault in self.servers:
            self.servers[fault].kill()
            self.servers[fault].start()
        elif fault == "worker":
            self.worker.kill()
            self.worker = self.site.worker()
        else:
            member.process.signal(signal.SIGKILL if fault == "consumer" else signal.SIGTERM)
            member.start(self._version)

    @contextlib.contextmanager
    def _lasting(self, kind, victim, member):
        """Each lasts beyond Kafka's session and Celery's lease, and until the block ends."""
        ends_at = time.monotonic() + self._random.uniform(4, 7)
        with contextlib.ExitStack() as undo:
            if kind == "frozen":
                process = self.worker if victim == "worker" else member.process
                process.signal(signal.SIGSTOP, group=True)
                undo.callback(process.signal, signal.SIGCONT, group=True)
            elif kind in ("silent", "slow"):
                name, value = ("silent", True) if kind == "silent" else ("delay", 0.05)
                setattr(member.links[victim], name, value)
                undo.callback(setattr, member.links[victim], name, 0)
            elif kind == "locked":
                locker = undo.enter_context(self.site.connect())
                locker.execute(f"BEGIN; LOCK eventbus_{victim} IN ACCESS EXCLUSIVE MODE")
            elif kind == "deploy":
                self._deploy({} if self._version else {"SECOND_VERSION": "1"})
            else:
                undo.callback(self._deploy, self._version)
                self._deploy(self._release)
            yield
            time.sleep(max(0, ends_at - time.monotonic()))

    @cached_property
    def _release(self):
        return {"SITE_PACKAGE": install_release(self.site.folder / "release")}

    def _deploy(self, version):
        """One process at a time, the new one starting while the old one stops."""
        self._version = version
        self.worker.signal(signal.SIGTERM)
        self.worker = self.site.worker(env=version)
        for member in self.members:
            old = member.process
            old.signal(signal.SIGTERM)
            member.start(version)
            assert old.wait() == 0, old.describe()

    def _probe(self):
        """An event of a new aggregate for each partition. Returns their ids."""
        probes = [f"probe-{next(self._probes)}" for _ in range(PARTITIONS)]
        for partition, probe in enumerate(probes):
            self.site.produce([(probe, 0)], partition=partition)
        return probes

    def _have_handled(self, subscribers, probes):
        query = "SELECT subscriber, order_id FROM effect WHERE order_id = ANY(%s)"
        handled = {*self.site.sql(query, probes), *(each[:2] for each in self._begins("probe-"))}
        return handled >= set(itertools.product(subscribers, probes))

    def _both_are_working(self):
        """A fault that met a rebalance would touch the partitions that were moving, too."""
        probes = self._probe()
        self._wait(lambda: self._have_handled(ALL, probes), "handling has stalled")
        owners = {(name, pid) for name, id, _, pid in self._begins("probe-") if id in probes}
        pids = [member.process.pid for member in self.members]
        reports = "SELECT convert_from(document, 'UTF8')::json FROM eventbus_presence"
        sharing = {
            (report["group"], int(report["process"].rpartition(":")[2]))
            for (report,) in self.site.sql(f"{reports} WHERE expires_at > now()")
            if len(report["holdings"]) == PARTITIONS // 2
        }
        return owners >= set(itertools.product(WITHOUT_QUERIES, pids)) and sharing >= set(
            itertools.product(map(self.site.group, ALL), pids)
        )

    def _wait(self, condition, message):
        consumers = [member.process for member in self.members]

        def holds():
            for consumer in consumers:
                assert consumer.running, consumer.describe()
            return condition()

        def story():
            return "\n".join([message, *(p.describe() for p in (*consumers, self.worker))])

        wait_until(holds, 240, story, interval=0.3)

    def _begins(self, prefix=""):
        """(subscriber, order id, step, process id), in the order begun."""
        lines = (self.site.folder / "begins").read_text().split("\n")[:-1]
        entries = [line.split() for line in lines if prefix in line]
        entries.sort(key=lambda fields: int(fields[0]))
        return [(name, order, int(step), int(pid)) for _, name, order, step, pid in entries]

    def _effects(self):
        return self.site.sql("SELECT coalesce(max(id), 0) FROM effect")[0][0]

    def _replay(self):
        """Only what was meant to fail. Any other dead letter stays for the audit."""
        self.site.sql(
            "UPDATE eventbus_deadletter SET state = 'replayed' "
            "WHERE state = 'failed' AND error_type IN ('GiveUp', 'NoHandler')"
        )

    def _is_finished(self):
        site, broker = self.site, self.broker
        if site.sql("SELECT 1 FROM eventbus_outboxrow LIMIT 1"):
            return False
        ends = broker.end_offsets(site.topic)
        is_committed = all(broker.committed(site.group(name), site.topic) == ends for name in ALL)
        self._replay()
        kinds = set(site.sql("SELECT DISTINCT state, error_type FROM eventbus_deadletter"))
        unexpected = any(state == "failed" and error != "GiveUp" for state, error in kinds)
        return is_committed and (not kinds or unexpected)
