"""What other systems write, through real Kafka to Django handlers."""

import json
from contextlib import closing

from tests.acceptance.site import cloud_event
from tests.formats.samples import as_bytes, change, eventuate, multi_message
from tests.formats.stand_in import StandIn
from tests.waiting import wait_until

NOTING = """
    @handler("order")
    def work(event: Stepped):
        note("done", event)
"""
KEYS = ["o-1", "o-2", "o-42", "o-100", "order-1001", "1042", "注文-7"]


def stepped(order_id, step):
    """One message of a multi-message record."""
    return order_id, eventuate(order_id, "order.stepped", f"{order_id}-{step}", {"step": step})


def errors(site):
    failed = [each for each in site.dead_letters() if each["state"] == "failed"]
    return {each["aggregate_id"]: each["error"] for each in failed}


def test_a_java_producers_records_reach_a_handler_on_the_same_partitions_as_ours(site, kafka):
    kafka.create_topic(site.topic, partitions=12)
    site.install("""
        class Moved(OrderEvent, name="order.moved", aliases=["com.shop.Moved"]):
            pass

        @handler("order")
        def work(envelope: Envelope[Moved]):
            note(f"partition-{envelope.partition}", envelope.event)
    """)
    lines = [
        f"__TypeId__:com.shop.Moved\t{key}\t{json.dumps({'orderId': key, 'step': '0'})}\n"
        for key in KEYS
    ]
    kafka.run_tool(
        "org.apache.kafka.tools.ConsoleProducer",
        *("--bootstrap-server", kafka.bootstrap, "--topic", site.topic),
        *("--property", "parse.key=true", "--property", "parse.headers=true"),
        input="".join(lines),
    )
    site.run(
        "shell",
        "-c",
        "from eventbus import publish; from shop.handlers import Moved\n"
        f"for key in {KEYS!a}: publish(Moved(order_id=key, step=1), outbox=False)",
    )

    site.run("consume", "--until-idle")

    places = [{n.order_id: n.label for n in site.notes() if n.step == step} for step in (0, 1)]
    expected = dict(zip(KEYS, (f"partition-{n}" for n in (6, 3, 6, 6, 6, 11, 2)), strict=True))
    assert places == [expected, expected]


def test_a_multi_message_record_is_acked_when_its_last_event_has_finished(site, kafka):
    kafka.create_topic(site.topic, partitions=2)
    site.install("""
        @handler("order")
        def work(event: Stepped):
            if event.order_id == "slow":
                wait_for("slow")
            note("done", event)
    """)
    batch = multi_message(stepped("slow", 0), stepped("a", 1), stepped("slow", 1), stepped("b", 0))
    site.produce_raw([cloud_event("a", 0), (b"slow", batch, []), cloud_event("a", 2)], partition=0)
    site.consume()

    wait_until(lambda: site.steps("done") == {"a": [0, 1, 2], "b": [0]})
    # Its commit shows that one has been made since.
    site.produce([("later", 0)], partition=1)
    wait_until(lambda: kafka.committed(site.group(), site.topic).get(1) == 1)
    assert kafka.committed(site.group(), site.topic) == {0: 1, 1: 1}
    site.open("slow")
    wait_until(lambda: kafka.committed(site.group(), site.topic) == {0: 3, 1: 1})
    assert site.steps("done") == {"a": [0, 1, 2], "b": [0], "later": [0], "slow": [0, 1]}


def test_a_retry_or_a_replay_repeats_only_one_event_of_its_record(site, kafka):
    kafka.create_topic(site.topic)
    site.install("""
        @handler("order", retry=RetryPolicy(attempts=2, delay=0.01))
        def work(event: Stepped):
            note("began", event)
            if (event.order_id, event.step) == ("bad", 1) and not is_open("mended"):
                raise ValueError("not yet")
    """)
    steps = [("a", 0), ("bad", 0), ("bad", 1), ("bad", 2), ("a", 1)]
    messages = [stepped(*each) for each in steps]
    site.produce_raw([(b"a", multi_message(*messages, ("broken", b"{")), [])])

    site.run("consume", "--until-idle")
    assert site.steps("began") == {"a": [0, 1], "bad": [0, 1, 1]}
    assert kafka.committed(site.group(), site.topic) == {0: 1}
    assert "Message 6 of the multi-message record" in errors(site)["broken"]

    site.open("mended")
    site.run("eventbus", "dead-letters", "replay", "--all")
    site.run("consume", "--until-idle")
    assert site.steps("began") == {"a": [0, 1], "bad": [0, 1, 1, 1, 2]}
    assert site.stored() == [("broken", 0, "failed")]


def test_a_registry_outage_leaves_no_dead_letter(site, kafka):
    kafka.create_topic(site.topic)
    fields = [{"name": "order_id", "type": "string"}, {"name": "step", "type": "int"}]
    with closing(StandIn()) as registry:
        prefix = registry.add("AVRO", {"type": "record", "name": "Stepped", "fields": fields})
        registry.failure = (503, {"error_code": 50301})
        aggregates = {"order": {"FORMAT": "registry", "TYPE": "order.stepped"}}
        site.install(NOTING, AGGREGATES=aggregates, SCHEMA_REGISTRY=registry.settings)
        site.produce_raw([(b"a", prefix + b"\2a" + bytes([2 * step]), []) for step in range(3)])
        consumer = site.consume("--until-idle")

        wait_until(lambda: len(registry.requests) >= 3)
        assert (site.notes(), site.stored()) == ([], [])
        registry.failure = None
        assert consumer.wait(120) == 0
    assert (site.steps("done"), site.stored()) == ({"a": [0, 1, 2]}, [])
    assert consumer.output.count("Schema Registry answers with HTTP status 503") == 1


def test_odd_records_are_handled_or_become_dead_letters_that_name_the_cause(site, kafka):
    kafka.create_topic(site.topic)
    site.install("""
        from eventbus import Tombstone

        @handler("order")
        def work(envelope: Envelope[Stepped]):
            note("done", envelope.event)

        @handler("order")
        def forget(tombstone: Tombstone):
            note("forgot", Stepped(order_id=tombstone.aggregate_id, step=0))
    """)

    def odd(name, *, key=..., value=..., before=(), after=()):
        own_key, own_value, headers = cloud_event(name, 0)
        return (
            own_key if key is ... else key,
            own_value if value is ... else value,
            [*before, *headers, *after],
        )

    site.produce_raw(
        [
            odd("null-key", key=None),
            odd("binary-key", key=b"\xff\0"),
            odd("null-header", after=[("reply", None)]),
            odd("binary-header", after=[("trace", b"\xff\xfe")]),
            odd("repeated-header", before=[("ce_type", b"order.other")]),
            odd("marked", value=b'\xef\xbb\xbf{"step": 0}'),
            (b"deleted", None, []),
            odd("null-value", value=None),
            odd("binary-type", after=[("ce_type", b"\xff")]),
            odd("null-id", after=[("ce_id", None)]),
            odd("wide", value='{"step": 0}'.encode("utf-16")),
            odd("deep", value=b'{"a":' * 100_000),
            (b"unknown", b"hello", []),
        ]
    )

    site.run("consume", "--until-idle")

    handled = [
        "binary-header",
        "binary-key",
        "marked",
        "null-header",
        "null-key",
        "repeated-header",
    ]
    assert sorted(site.steps("done")) == handled
    assert site.seen("forgot") == [("deleted", 0)]
    causes = {
        "null-value": "missing required field `step`",
        "binary-type": "header ce_type is not UTF-8",
        "null-id": 'required attribute "id"',
        "wide": "UTF-16",
        "deep": "nested too deeply",
        "unknown": "no known format",
    }
    found = errors(site)
    assert {
        key: causes[key] if causes[key] in text else text for key, text in found.items()
    } == causes
    assert kafka.committed(site.group(), site.topic) == {0: 13}


def test_an_event_with_no_type_waits_as_a_dead_letter_for_the_setting(site, kafka):
    kafka.create_topic(site.topic)
    site.install(NOTING, AGGREGATES={"order": {"FORMAT": "debezium-outbox"}})
    site.produce_raw([(b'"a"', json.dumps(f'{{"step": {n}}}').encode(), []) for n in range(2)])

    site.run("consume", "--until-idle")
    assert 'set "TYPE"' in errors(site)["a"]

    site.install(
        NOTING, AGGREGATES={"order": {"FORMAT": "debezium-outbox", "TYPE": "order.stepped"}}
    )
    site.run("eventbus", "dead-letters", "replay", "--all")
    site.run("consume", "--until-idle")
    assert (site.steps("done"), site.stored()) == ({"a": [0, 1]}, [])


def test_a_celery_task_gets_a_row_before_and_after(site, kafka):
    kafka.create_topic(site.topic)
    handlers = """
        from eventbus import Change

        @handler("order")
        @shared_task
        def work(change: Change[Stepped]):
            note(change.op, change.before, change.after)
    """
    site.install(handlers, AGGREGATES={"order": {"FORMAT": "debezium"}})
    update = change("u", {"order_id": 7, "step": 1}, {"order_id": 7, "step": 2})
    site.produce_raw([(b'{"order_id": 7}', value, []) for value in (as_bytes(update), None)])
    site.worker()

    site.run("consume", "--until-idle")

    assert (site.steps("u"), site.stored()) == ({"7": [1, 2]}, [])
