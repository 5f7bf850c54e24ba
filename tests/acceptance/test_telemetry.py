"""Metrics, probes, traces and logs, from real processes."""

import json
import signal
import socket

from eventbus.operations.metrics.catalogue import CATALOGUE
from tests.acceptance.scraping import ANY_PORT, Scraper
from tests.acceptance.site import cloud_event
from tests.services.service import free_port

PUBLISH = """
from eventbus import publish
from tests.acceptance.probe import Stepped
publish(Stepped(order_id="o-1", step=0))
"""


def json_lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def test_metrics_show_a_slow_and_a_broken_order_and_probes_follow_a_shutdown(site, kafka):
    kafka.create_topic(site.topic, partitions=1)
    site.install(
        """
        @handler("order")
        def work(event: Stepped):
            if event.order_id == "broken":
                raise GiveUp("no")
            if event.order_id == "slow":
                wait_for("slow")
        """,
        DRAIN_TIMEOUT=120,
    )
    site.produce([("fine", 0), ("slow", 0), ("broken", 0), ("broken", 1), ("fine", 1)])
    key, value, headers = cloud_event("fine", 2)
    site.produce_raw([(key, value, [*dict(headers, ce_type=b"order.unknown").items()])])
    consumer = site.consume(*ANY_PORT)
    scraper = Scraper(consumer)

    scraper.wait_for(
        consumer,
        deliveries_succeeded_total=2,
        attempts_failed_total=1,
        dead_lettered_total=1,
        events_passed_over_total=1,
        ack_nacks_total=2,
        handler_open_runs=1,
        pending_records=1,
        committed_offset=1,
        end_offset=6,
        lag_records=5,
        dead_letters=1,
        held_deliveries=1,
        outbox_rows=0,
        outbox_relay_up=1,
    )
    samples = {each.name: each for each in scraper.samples()}
    assert CATALOGUE.keys() - samples == {
        "eventbus_processes_up",
        "eventbus_process_restarts_total",
    }
    where = {"subscriber": "shop", "topic": site.topic, "partition": "0"}
    assert samples["eventbus_lag_records"].labels == where
    assert 0 < samples["eventbus_oldest_pending_age_seconds"].value < 300
    assert scraper.get("/live") == scraper.get("/ready") == (200, "ok\n")
    assert scraper.get("/settings.py")[0] == 404

    consumer.signal(signal.SIGTERM)
    consumer.wait_until(lambda: scraper.get("/ready") == (503, "It is stopping.\n"))
    assert scraper.get("/live")[0] == 200
    site.open("slow")
    assert consumer.wait() == 0


def test_with_no_broker_it_is_live_but_not_ready_and_the_outbox_shows(site):
    site.install(
        """
        @handler("order")
        def work(event: Stepped): ...
        """,
        URL=f"kafka://127.0.0.1:{free_port()}",
    )
    site.run("shell", "-c", PUBLISH)
    consumer = site.consume(*ANY_PORT, "--no-relay", "--no-scheduler")
    scraper = Scraper(consumer)

    scraper.wait_for(consumer, broker_up=0, lag_records=None, outbox_rows=1, outbox_relay_up=0)
    assert scraper.get("/live") == (200, "ok\n")
    assert scraper.get("/ready") == (
        503,
        "shop has not joined its group, or none of its topics exists.\n"
        'The broker of "default" does not answer.\n',
    )


def test_a_stuck_loop_is_not_live(site, kafka):
    kafka.create_topic(site.topic, partitions=1)
    site.install("""
        from eventbus.consumer.loop import EngineLoop
        turn = EngineLoop.turn
        EngineLoop.turn = lambda loop: (wait_for("loop"), turn(loop))

        @handler("order")
        def work(event: Stepped): ...
    """)
    consumer = site.consume(*ANY_PORT)
    scraper = Scraper(consumer)

    assert scraper.get("/live") == (503, "The loop of shop is not turning.\n")
    site.open("loop")
    consumer.wait_until(lambda: scraper.get("/live")[0] == 200)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        output = site.run("consume", "--http", address, status=1)
    assert f"--http cannot listen on {address}: Address already in use." in output


RECORDING = """
import json, logging, os
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

provider = TracerProvider()
exporter = ConsoleSpanExporter(
    out=open("spans", "a"), formatter=lambda span: span.to_json(indent=None) + "\\n"
)
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)

class Recorder(logging.Handler):
    def emit(self, record):
        fields = {k: v for k, v in vars(record).items() if k.startswith("eventbus_")}
        raised = record.exc_info and logging.Formatter().formatException(record.exc_info)
        line = {"text": record.getMessage(), "level": record.levelname, "raised": raised, **fields}
        with open("records", "a") as file:
            file.write(json.dumps(line) + "\\n")

for name in ("shop", "eventbus"):
    logging.getLogger(name).addHandler(Recorder())
"""


def test_spans_and_log_records_follow_an_event_through_the_outbox_kafka_and_celery(site, kafka):
    kafka.create_topic(site.topic, partitions=1)
    site.install(
        """
        import logging
        from opentelemetry import trace
        log = logging.getLogger(__name__)

        def say(text):
            with trace.get_tracer("shop").start_as_current_span(text):
                log.warning(text, extra={"event_id": "the user's own"})

        @handler("order", name="thread")
        def in_thread(event: Stepped): say("in thread")

        @handler("order", name="async")
        async def in_coroutine(event: Stepped): say("in async")

        @handler("order", name="batch", batch=10)
        def in_batch(events: list[Stepped]): say("in batch")

        @handler("order", name="celery")
        @shared_task
        def in_task(event: Stepped): say("in celery")

        @handler("order", name="future", retry=RetryPolicy(attempts=1))
        def in_future(event: Stepped):
            return ThreadPoolExecutor().submit(divide)

        def divide():
            1 / 0
        """,
        settings=RECORDING,
    )
    site.worker()
    site.run("shell", "-c", PUBLISH)
    site.run("consume", "--until-idle")

    spans = json_lines(site.folder / "spans")
    (created,) = [each for each in spans if each["name"] == f"create {site.topic}"]
    event_id = created["attributes"]["messaging.message.id"]
    handled = {each["attributes"].get("eventbus.handler"): each for each in spans}
    for name in ("thread", "async", "celery", "future"):
        assert handled[name]["context"]["trace_id"] == created["context"]["trace_id"]
        assert handled[name]["parent_id"] == created["context"]["span_id"]
        assert handled[name]["attributes"]["messaging.message.id"] == event_id
    assert [link["context"] for link in handled["batch"]["links"]] == [created["context"]]
    assert handled["future"]["status"] == {
        "status_code": "ERROR",
        "description": "ZeroDivisionError",
    }

    records = {each["text"]: each for each in json_lines(site.folder / "records")}
    for name in ("thread", "async", "batch", "celery"):
        (own,) = [each for each in spans if each["name"] == f"in {name}"]
        assert own["parent_id"] == handled[name]["context"]["span_id"]
        assert records[f"in {name}"] == {
            "text": f"in {name}",
            "level": "WARNING",
            "raised": None,
            "eventbus_handler": name,
            "eventbus_event_id": event_id,
            "eventbus_event_type": "order.stepped",
            "eventbus_aggregate_id": "o-1",
            "eventbus_position": f"{site.topic}[0]@0",
            "eventbus_attempt": 1,
        }
    (error,) = [each for each in records.values() if each["level"] == "ERROR"]
    assert (error["eventbus_handler"], error["eventbus_event_id"]) == ("future", event_id)
    assert "in divide" in error["raised"]


def test_the_probes_need_no_extra(site, kafka):
    kafka.create_topic(site.topic, partitions=1)
    site.install(
        """
        @handler("order")
        def work(event: Stepped): ...
        """,
        settings="import sys; sys.modules['prometheus_client'] = None",
    )
    consumer = site.consume(*ANY_PORT)
    scraper = Scraper(consumer)
    consumer.wait_until(lambda: scraper.get("/ready") == (200, "ok\n"))
    assert scraper.get("/live") == (200, "ok\n")
    assert scraper.get("/metrics") == (
        501,
        '/metrics needs prometheus-client. Install eventbus with its "metrics" extra.\n',
    )
