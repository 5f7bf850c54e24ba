"""Celery handlers under `consume`, with a real broker, Redis, database and workers."""

import pytest

from tests.acceptance.site import Site, in_sequence, interleaved
from tests.services import RabbitMQ, Redis
from tests.waiting import wait_until

GATED = """
    @handler("order")
    @shared_task
    def work(event: Stepped):
        note("began", event)
        if event.order_id == "slow":
            wait_for("slow")
        note("ended", event)
"""


def story(site, order_id):
    return [f"{note.label} {note.step}" for note in site.notes() if note.order_id == order_id]


def finish(consumer, site, kafka):
    consumer.wait_until(
        lambda: kafka.committed(site.group(), site.topic) == kafka.end_offsets(site.topic), 120
    )


def test_f23_no_copy_from_a_killed_consumer_runs_beside_or_after_a_later_event(site, kafka):
    kafka.create_topic(site.topic)
    site.install(GATED)
    site.produce([("slow", 1), ("queued", 1), ("slow", 2), ("queued", 2)])
    first_worker = site.worker("-c", "1", "-l", "info")
    killed = site.consume()
    first_worker.wait_for_line("] received", count=2)
    killed.wait_until(lambda: site.seen("began") == [("slow", 1)])
    killed.kill()

    second_worker = site.worker("-l", "info")
    heir = site.consume()
    # More than the first worker can prefetch, so that one shows the heir at work.
    site.produce([(f"free-{n}", 1) for n in range(8)])
    second_worker.wait_for_line("succeeded")
    assert story(site, "slow") == ["began 1"]
    site.open("slow")
    finish(heir, site, kafka)
    first_worker.wait_for_line("] ignored")

    assert story(site, "slow") == [*["began 1", "ended 1"] * 2, "began 2", "ended 2"]
    assert story(site, "queued") == ["began 1", "ended 1", "began 2", "ended 2"]


def test_f6_redis_restarts_empty_under_a_running_consumer(
    tmp_path, spawn, kafka, postgres_url, start_service
):
    redis = start_service(Redis(persistent=False))
    site = Site(tmp_path / "site", spawn, kafka.url, postgres_url, redis.url)
    kafka.create_topic(site.topic)
    site.install(GATED, CELERY_LEASE=3)
    site.produce([("slow", 1), ("slow", 2)])
    site.worker()
    consumer = site.consume()
    consumer.wait_until(lambda: site.seen("began") == [("slow", 1)])

    redis.kill()
    site.produce(interleaved(20, 3))
    redis.start()
    consumer.wait_until(lambda: len(site.seen("ended")) == 60, 120)
    assert site.steps("ended") == in_sequence(20, 3)
    assert story(site, "slow") == ["began 1"]
    site.open("slow")
    finish(consumer, site, kafka)

    assert story(site, "slow")[-4:] == ["began 1", "ended 1", "began 2", "ended 2"]
    assert site.stored() == []


def test_workers_dedupe_inside_middleware_and_an_event_that_kills_them_is_a_dead_letter(
    site, kafka
):
    kafka.create_topic(site.topic)
    site.install(
        """
        twice = RetryPolicy(attempts=2, delay=0.1, detect_outages=False)

        def audit(handle):
            def call(described):
                note("audited", *(envelope.event for envelope in described.envelopes))
                return handle(described)
            return call

        def apply(kind, events):
            for event in events:
                with connection.cursor() as cursor:
                    row = [kind, event.order_id, event.step]
                    cursor.execute("INSERT INTO effects VALUES (%s, %s, %s)", row)
                if event.order_id == "poison":
                    os.kill(os.getpid(), signal.SIGKILL)

        @handler("order", dedupe=True, retry=twice)
        @shared_task
        def single(event: Stepped):
            apply("single", [event])

        @Subscriber("batch").handler("order", dedupe=True, retry=twice, batch=10)
        @shared_task
        def batch(events: list[Stepped]):
            apply("batch", events)
        """,
        MIDDLEWARE=["shop.handlers.audit"],
        settings="app.conf.worker_lost_wait = 0.5",
    )
    site.sql("CREATE TABLE effects (kind text, order_id text, step integer)")
    site.produce([("poison", 0), *interleaved(3, 2), *interleaved(3, 3)])
    site.worker()
    consumer = site.consume("--until-idle")
    assert consumer.wait(180) == 0

    for kind in ("single", "batch"):
        effects = site.sql("SELECT order_id, step FROM effects WHERE kind = %s", kind)
        assert sorted(effects) == sorted(interleaved(3, 3))
    assert site.stored() == [("poison", 0, "failed")] * 2
    assert set(site.seen("audited")) == {("poison", 0), *interleaved(3, 3)}
    assert consumer.pid not in {note.pid for note in site.notes("audited")}


@pytest.mark.slow
def test_rabbitmq_carries_every_event_once_and_in_order_across_its_restart(
    tmp_path, spawn, kafka, postgres_url, redis_server, start_service
):
    rabbitmq = start_service(RabbitMQ())
    site = Site(tmp_path / "site", spawn, kafka.url, postgres_url, rabbitmq.url)
    kafka.create_topic(site.topic)
    site.install(GATED, REDIS_URL=redis_server.url, CELERY_LEASE=3)
    site.produce(interleaved(20, 20))
    site.worker()
    consumer = site.consume()
    consumer.wait_until(lambda: len(site.seen("ended")) >= 50)

    rabbitmq.kill()
    consumer.wait_for_line("Celery's broker is unavailable")
    assert len(site.seen("ended")) < 400
    rabbitmq.start()
    finish(consumer, site, kafka)

    assert site.steps("began") == site.steps("ended") == in_sequence(20, 20)
    assert site.stored() == []


ENDINGS = """
    from celery import chain
    from celery.exceptions import Ignore, Reject, Retry

    def write(order_id, step):
        with connection.cursor() as cursor:
            cursor.execute("INSERT INTO effects VALUES (%s, %s)", [order_id, step])

    @shared_task
    def successor(order_id, step):
        write(order_id, step)

    once = RetryPolicy(attempts=1, detect_outages=False)

    @handler("order", dedupe=True, retry=once)
    @shared_task(bind=True, autoretry_for=[KeyError], default_retry_delay=0, soft_time_limit=5)
    def work(self, event: Stepped):
        ending = event.order_id
        write(ending, self.request.retries)
        if self.request.retries:
            return
        match ending:
            case "ignore":
                raise Ignore
            case "replace":
                raise self.replace(successor.s(ending, 10))
            case "replace-by-chain":
                self.replace(chain(successor.si(ending, 10), successor.si(ending, 11)))
            case "replace-by-itself":
                self.replace(self.s(*self.request.args))
            case "send-itself":
                self.apply_async(self.request.args)
            case "retry":
                raise self.retry()
            case "retry-and-return":
                self.retry(throw=False)
            case "retry-and-ignore":
                self.retry(throw=False)
                raise Ignore
            case "autoretry":
                raise KeyError
            case "unsent-retry":
                raise Retry
            case "reject":
                raise Reject(requeue=True)
            case "soft-limit":
                wait_for("never")
            case "exit":
                raise SystemExit(0)
            case "cancelled":
                raise asyncio.CancelledError
            case "commit-fails":
                write(ending, 0)
                raise Ignore
"""
# The steps that are committed: Celery's count of retries, or 10 and up from a replacement.
COMMITTED = {
    "ignore": [0],
    "replace": [0, 10],
    "replace-by-chain": [0, 10, 11],
    "replace-by-itself": [1],
    "send-itself": [1],
    "retry": [1],
    "retry-and-return": [1],
    "retry-and-ignore": [1],
    "autoretry": [1],
}
FAILED = {
    "unsent-retry": "RetryNotSent",
    "reject": "Reject",
    "soft-limit": "SoftTimeLimitExceeded",
    "exit": "WorkerLostError",
    "cancelled": "CancelledError",
    "commit-fails": "IntegrityError",
}


@pytest.mark.parametrize("mode", ["prefork", "threads", "eager"])
def test_f30_however_a_task_ends_its_writes_are_committed_or_it_is_a_dead_letter(site, kafka, mode):
    """F30, and the other ways in which a task can end without returning or simply failing."""
    committed, failed = dict(COMMITTED), dict(FAILED)
    if mode != "prefork":
        del failed["soft-limit"]
        failed["exit"] = "SystemExit"
    if mode == "eager":
        # There it is a call inside the running task.
        del committed["send-itself"]
    kafka.create_topic(site.topic)
    eager = mode == "eager"
    settings = f"app.conf.update(worker_lost_wait=0.5, task_always_eager={eager})"
    site.install(ENDINGS, settings=settings, CELERY_LEASE=300)
    site.sql("CREATE TABLE effects (id text, step int, UNIQUE (id, step) INITIALLY DEFERRED)")
    site.produce([(ending, 0) for ending in [*committed, *failed]])
    if not eager:
        site.worker("-P", mode)
    consumer = site.consume()
    finish(consumer, site, kafka)

    letters = site.sql("SELECT aggregate_id, error FROM eventbus_deadletter")
    assert {ending: error.split(":")[0] for ending, error in letters} == failed
    query = "SELECT id, array_agg(step ORDER BY step) FROM effects GROUP BY id"
    wait_until(lambda: dict(site.sql(query)) == committed, 30, lambda: str(site.sql(query)))
