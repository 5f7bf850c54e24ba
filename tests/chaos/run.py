import random
import signal
import time
from collections import Counter, defaultdict
from dataclasses import dataclass

from tests.acceptance.site import Site, interleaved
from tests.waiting import wait_until

ORDERS = 500
SUBSCRIBERS = ("single", "batch", "celery")
HANDLERS = """
    retry = RetryPolicy(attempts=30, delay=0.1, max_delay=1)

    def write(subscriber, events):
        rows = ", ".join(["(%s, %s, %s)"] * len(events))
        values = [value for e in events for value in (subscriber, e.order_id, e.step)]
        with connection.cursor() as cursor:
            cursor.execute(f"INSERT INTO effect (subscriber, order_id, step) VALUES {rows}", values)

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
"""
# One round of victims. Consumers are the likeliest to die in real life too.
ROUND = ("consumer", "consumer", "consumer, gently", "worker", "redis", "postgres", "kafka")


@dataclass
class Audit:
    lost: int
    twice: int
    out_of_order: int
    dead_letters: int


def audit(effects, steps, dead_letters=0):
    """`effects` are (subscriber, order id, step), in the order written."""
    lanes = defaultdict(list)
    for subscriber, order_id, step in effects:
        lanes[subscriber, order_id].append(step)
    expected = {(name, *each) for name in SUBSCRIBERS for each in interleaved(ORDERS, steps)}
    return Audit(
        lost=len(expected - set(effects)),
        twice=len(effects) - len(set(effects)),
        out_of_order=sum(seen != sorted(seen) for seen in lanes.values()),
        dead_letters=dead_letters,
    )


class Chaos:
    def __init__(self, folder, spawn, kafka, redis, postgres, *, seed, say=lambda line: None):
        self.site = site = Site(folder, spawn, kafka.url, postgres.create_database(), redis.url)
        self.servers = {"kafka": kafka, "redis": redis, "postgres": postgres}
        self.kills = Counter()
        self._random = random.Random(seed)
        self._say = say
        kafka.create_topic(site.topic, partitions=4)
        site.install(
            HANDLERS,
            settings="app.conf.broker_connection_max_retries = None",
            CELERY_LEASE=3,
            DRAIN_TIMEOUT=3,
            OPTIONS={"session.timeout.ms": 3000, "heartbeat.interval.ms": 300},
        )
        site.sql(
            "CREATE TABLE effect (id serial PRIMARY KEY, subscriber text, order_id text, step int)"
        )
        self.consumers = [site.consume(), site.consume()]
        self.worker = site.worker()

    def run(self, events, kills):
        """Each kill comes while a fresh share of the events is being handled."""
        site, steps = self.site, events // ORDERS
        traffic = interleaved(ORDERS, steps)
        victims = []
        while len(victims) < kills:
            victims += self._random.sample(ROUND, len(ROUND))
        for number, victim in enumerate(victims[:kills]):
            before = self._effects()
            site.produce(traffic[number * events // kills : (number + 1) * events // kills])
            self._wait(lambda before=before: self._effects() > before, "handling has stalled")
            time.sleep(self._random.uniform(0, 0.3))
            self._say(f"{number + 1:3} of {kills}: {victim}, at {self._effects():,} effects")
            self._kill(victim)
        self._wait(self._is_finished, "the backlog was never finished")
        rows = site.sql("SELECT subscriber, order_id, step FROM effect ORDER BY id")
        return audit(rows, steps, len(site.stored()))

    def _kill(self, victim):
        self.kills[victim] += 1
        if victim in self.servers:
            self.servers[victim].kill()
            self.servers[victim].start()
        elif victim == "worker":
            self.worker.kill()
            self.worker = self.site.worker()
        else:
            consumer = self.consumers.pop(self._random.randrange(2))
            consumer.signal(signal.SIGKILL if victim == "consumer" else signal.SIGTERM)
            self.consumers.append(self.site.consume())

    def _wait(self, condition, message):
        def holds():
            for consumer in self.consumers:
                assert consumer.running, consumer.describe()
            return condition()

        def story():
            return "\n".join([message, *(p.describe() for p in (*self.consumers, self.worker))])

        wait_until(holds, 240, story, interval=0.1)

    def _effects(self):
        return self.site.sql("SELECT coalesce(max(id), 0) FROM effect")[0][0]

    def _is_finished(self):
        site, kafka = self.site, self.servers["kafka"]
        ends = kafka.end_offsets(site.topic)
        if any(kafka.committed(site.group(name), site.topic) != ends for name in SUBSCRIBERS):
            return False
        states = {state for *_, state in site.stored()}
        return not states or "failed" in states
