"""A real registry, which returns Protobuf as .proto text, between `publish` and `consume`."""

import json

import pytest
from confluent_kafka import Consumer, TopicPartition
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from tests.producers.received import received
from tests.services.apicurio import Apicurio
from tests.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

AVRO_KEY = {"type": "record", "name": "Key", "fields": [{"name": "id", "type": "long"}]}
MONEY = {"type": "bytes", "logicalType": "decimal", "precision": 10, "scale": 2}
SCHEMAS = {
    "avro": {
        "type": "record",
        "name": "Paid",
        "fields": [{"name": "id", "type": "long"}, {"name": "total", "type": MONEY}],
    },
    "json": {
        "title": "Paid",
        "type": "object",
        "properties": {"id": {"type": "integer"}, "total": {"type": "number", "multipleOf": 0.01}},
    },
    "protobuf": 'syntax = "proto3";\nmessage Paid {\n  int64 id = 1;\n  string total = 2;\n}\n',
}
HANDLERS = f"""
    from decimal import Decimal
    from eventbus import Event, Tombstone
    from tests.producers.received import keep

    def declare(aggregate):
        class Paid(Event, aggregate=aggregate, key="id", name="Paid"):
            id: int
            total: Decimal

        @handler(aggregate, name=aggregate)
        def work(envelope: Envelope[Paid]):
            keep(envelope)

        return Paid

    classes = [declare(aggregate) for aggregate in {[*SCHEMAS]}]
"""
PUBLISH = """
from decimal import Decimal
from eventbus import publish
from shop.handlers import classes
for cls in classes:
    publish(cls(id=1042, total=Decimal("19.99")), outbox=False)
"""


@pytest.fixture(scope="module")
def apicurio(start_module_service):
    return start_module_service(Apicurio())


@pytest.fixture(scope="module")
def site(new_site, module_database, kafka, apicurio):
    site = new_site(module_database)
    key_types = {"avro": "registry", "json": "string", "protobuf": "long"}
    site.install(
        HANDLERS,
        SCHEMA_REGISTRY={"url": apicurio.url, "timeout": 60},
        AGGREGATES={kind: {"FORMAT": "registry", "KEY_TYPE": key_types[kind]} for kind in SCHEMAS},
    )
    site.prefixes = {}
    for kind, schema in SCHEMAS.items():
        topic = kafka.create_topic(f"{site.namespace}.{kind}")
        site.prefixes[kind] = apicurio.register(f"{topic}-value", kind.upper(), schema)
    apicurio.register(f"{site.namespace}.avro-key", "AVRO", AVRO_KEY)
    site.run("shell", "-c", PUBLISH)
    # Another producer's, with no headers: id 7, and the total "1.5".
    site.topic = f"{site.namespace}.protobuf"
    site.produce_raw([((7).to_bytes(8), site.prefixes["protobuf"] + b"\0\x08\7\x12\x031.5", [])])
    site.run("consume", "--until-idle", timeout=300)
    assert site.dead_letters() == []
    return site


def first_record(kafka, topic):
    consumer = Consumer({"bootstrap.servers": kafka.bootstrap, "group.id": "onlooker"})
    try:
        consumer.assign([TopicPartition(topic, 0, 0)])
        return wait_until(lambda: consumer.consume(1, 0.1), 60)[0]
    finally:
        consumer.close()


def events(site, kind):
    return {each.id: each.read_as(dict) for each in received(site, kind)}


@pytest.mark.parametrize("kind", SCHEMAS)
def test_what_is_published_is_read(site, kind):
    assert events(site, kind)["1042"] == {"id": 1042, "total": "19.99"}


def test_another_producers_protobuf_is_read_by_its_proto_text(site, apicurio):
    schema_id = int.from_bytes(site.prefixes["protobuf"])
    sent = SchemaRegistryClient({"url": apicurio.url}).get_schema(schema_id, fmt="serialized")
    assert "message Paid" in sent.schema_str
    assert events(site, "protobuf")["7"] == {"id": 7, "total": "1.5"}


def test_a_decimal_is_a_json_number(site, kafka):
    assert first_record(kafka, f"{site.namespace}.json").value()[5:] == b'{"id":1042,"total":19.99}'


def test_our_key_has_the_bytes_that_confluents_serializer_gives_it(site, kafka, apicurio):
    options = {"auto.register.schemas": False, "use.latest.version": True}
    # Newer versions would ask the registry which strategy to use.
    if "subject.name.strategy.type" in AvroSerializer._default_conf:
        options["subject.name.strategy.type"] = "TOPIC"
    client, topic = SchemaRegistryClient({"url": apicurio.url}), f"{site.namespace}.avro"
    theirs = AvroSerializer(client, json.dumps(AVRO_KEY), conf=options)
    key = theirs({"id": 1042}, SerializationContext(topic, MessageField.KEY))
    assert first_record(kafka, topic).key() == key
