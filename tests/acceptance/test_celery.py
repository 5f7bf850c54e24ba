"""Celery handlers under `consume`, with a real broker, Redis, database and workers."""

from tests.acceptance.site import Site, in_sequence, interleaved
from tests.services import Redis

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
