import json
from datetime import UTC, datetime

import pytest
from cloudevents.core.bindings.kafka import KafkaMessage, from_kafka, to_binary, to_structured
from cloudevents.core.formats.json import JSONFormat
from cloudevents.core.v1.event import CloudEvent

from eventbus.formats.context import event_time, lineage, text_headers
from tests.formats.samples import BINARY, draft, format_of, read, readings, record, written
from tests.formats.stand_in import ORDER_AVRO

DATA = {"order_id": "o-1", "total": 1250}


def test_the_official_sdk_reads_what_we_write():
    ours = written(format_of(), draft(correlation_id="c-1", headers={"tenant": "a"}))
    event = from_kafka(KafkaMessage(dict(ours.headers), ours.key, ours.value), JSONFormat())
    assert event.get_data() == DATA
    assert (event.get_id(), event.get_source(), event.get_type()) == ("e-1", "shop", "order.placed")
    assert event.get_time() == datetime(2025, 3, 4, 9, 30, 0, 123456, UTC)
    assert event.get_extension("correlationid") == "c-1"


@pytest.mark.parametrize("mode", [to_binary, to_structured])
def test_we_read_what_the_official_sdk_writes(mode):
    attributes = {"id": "e-1", "source": "/shop", "type": "order.placed", "partitionkey": "o-1"}
    theirs = mode(CloudEvent(attributes, DATA), JSONFormat())
    given = record(theirs.value, theirs.headers, theirs.key)
    assert readings(format_of(), given) == [("o-1", "order.placed", "e-1", DATA)]


def test_eventuate_is_written_as_java_writes_it():
    value, headers = format_of("eventuate").write(draft(headers={"tenant": "a"}))
    assert headers == []
    assert json.loads(value) == {
        "payload": '{"order_id": "o-1", "total": 1250}',
        "headers": {
            "ID": "e-1",
            "PARTITION_ID": "o-1",
            "DESTINATION": "orders",
            "DATE": "Tue, 4 Mar 2025 09:30:00 GMT",
            "event-type": "order.placed",
            "event-aggregate-type": "order",
            "event-aggregate-id": "o-1",
            "event-source": "shop",
            "event-time": "2025-03-04T09:30:00.123456+00:00",
            "tenant": "a",
        },
    }


@pytest.mark.parametrize("name", ["cloudevents", "eventuate", "spring", "json", "registry"])
@pytest.mark.parametrize("spell", [str, str.swapcase])
def test_a_users_headers_cannot_change_the_event(name, spell, registry):
    registry.add("AVRO", ORDER_AVRO)
    format = format_of(name, registry=registry.settings)
    full = written(format, draft(correlation_id="c-0", causation_id="e-0"))
    own = text_headers(full, read(format, full)[0])
    names = [
        *own,
        *BINARY,
        "ce_partitionkey",
        "ce_subject",
        "ce_correlationid",
        "__value_schema_id",
    ]
    forged = {spell(each): "application/cloudevents;charset=utf-16" for each in names}

    given = written(format, draft(aggregate_id=None, headers={**forged, "tenant": "a"}))
    (message,) = read(format, given)
    headers = text_headers(given, message)
    assert (message.type, message.id, message.source) == ("order.placed", "e-1", "shop")
    assert (message.aggregate_id, lineage(headers), headers["tenant"]) == (None, (None, None), "a")
    assert event_time(given, message) == draft().time
