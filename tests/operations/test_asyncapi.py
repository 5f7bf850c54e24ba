import functools
import io
import json

import jsonschema
import pytest
from django.core.management import CommandError, call_command

from eventbus import publish

SHOP = '''
import enum, msgspec
from datetime import datetime
from decimal import Decimal

class Size(enum.Enum):
    SMALL = "small"

class Card(msgspec.Struct, tag=True):
    digits: str

class Cash(msgspec.Struct, tag=True):
    pass

class Packed(OrderEvent, name="com.example.Order$Packed/2", aliases=["order.packed"]):
    """The parcel is ready."""
    weight: Decimal
    size: Size
    corner: tuple[int, str]
    paid_by: Card | Cash
    discriminator: dict[str, tuple[int, int]] = {}
    at: datetime | None = None

class Row(msgspec.Struct):
    id: int

@billing.handler("order")
def invoice(event: Placed | Packed):
    """Opens an invoice."""

@billing.handler("order")
def audit(envelope: Envelope[dict]): ...

@Subscriber("mirror").handler("row")
def copy(change: Change[Row] | Tombstone): ...
'''
ROWS = {"row": {"TOPIC": "db.rows", "FORMAT": "debezium"}}


@pytest.fixture
def shop(declare, configure):
    configure(AGGREGATES=ROWS, TOPICS={"order": {"PARTITIONS": 6}})
    return declare(SHOP)


def asyncapi(*arguments):
    call_command("eventbus", "asyncapi", *arguments, stdout=(output := io.StringIO()))
    return json.loads(output.getvalue())


def follow(document, reference):
    return functools.reduce(dict.__getitem__, reference["$ref"].split("/")[1:], document)


def references(node):
    if isinstance(node, dict) and "$ref" in node:
        yield node
    if isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from references(child)


def fits(document, schema, value):
    return jsonschema.Draft7Validator({**document, "allOf": [schema]}).is_valid(value)


@pytest.mark.parametrize("format", ["cloudevents", "eventuate", "spring", "json"])
def test_the_document_is_valid_by_the_official_schema(shop, configure, node_modules, format):
    configure(AGGREGATES={**ROWS, "order": {"FORMAT": format}}, TOPICS={"order": {"PARTITIONS": 6}})
    official = node_modules / "@asyncapi/specs/schemas/3.0.0-without-$id.json"
    validator = jsonschema.Draft7Validator(json.loads(official.read_text()))
    document = asyncapi("--sends", "order")

    validator.validate(document)
    assert all(follow(document, reference) for reference in references(document))
    document["operations"]["shop.invoice"]["action"] = "subscribe"
    assert not validator.is_valid(document)


@pytest.mark.parametrize("format", ["cloudevents", "eventuate", "spring"])
def test_a_published_record_fits_its_message(shop, configure, bus, format):
    configure(AGGREGATES={**ROWS, "order": {"FORMAT": format}})
    publish(
        shop.Packed(
            order_id="o-1",
            weight=shop.Decimal("1.5"),
            size=shop.Size.SMALL,
            corner=(1, "a"),
            paid_by=shop.Card("1234"),
            discriminator={"a": (1, 2)},
        )
    )
    (record,) = bus.records
    document = asyncapi()
    message = document["components"]["messages"]["com.example.Order_Packed_2"]
    headers, payload = {name: value.decode() for name, value in record.headers}, record.value

    assert fits(document, message.get("headers", {}), headers)
    assert fits(document, message["payload"], json.loads(payload))
    assert not fits(document, message["payload"], {})
    if format != "eventuate":
        assert not fits(document, message["payload"], {**json.loads(payload), "corner": ["a", 1]})


def test_a_handler_is_an_operation_with_its_events_and_its_group(shop):
    assert asyncapi()["operations"]["shop.invoice"] == {
        "action": "receive",
        "channel": {"$ref": "#/channels/order"},
        "messages": [
            {"$ref": "#/channels/order/messages/order.placed"},
            {"$ref": "#/channels/order/messages/com.example.Order_Packed_2"},
        ],
        "tags": [{"name": "billing"}],
        "description": "Opens an invoice.",
        "bindings": {"kafka": {"groupId": {"type": "string", "enum": ["shop.billing"]}}},
    }


def test_only_the_aggregates_named_are_said_to_be_sent(shop):
    assert list(asyncapi()["operations"]) == ["shop.invoice", "shop.audit", "shop.copy"]
    assert len(asyncapi("--sends", "order")["operations"]["publish.order"]["messages"]) == 3
    with pytest.raises(CommandError, match=r'belongs to "ordr"\. Did you mean "order"\?'):
        asyncapi("--sends", "ordr")


def test_servers_and_topics_are_named_as_on_the_broker_and_without_secrets(shop, configure):
    options = {"security.protocol": "SASL_SSL", "sasl.password": "hunter2"}
    configure(URL="kafka://127.0.0.1:1,127.0.0.1:2", NAMESPACE="staging", OPTIONS=options)
    document = asyncapi()

    assert document["servers"]["default-2"] == {"host": "127.0.0.1:2", "protocol": "kafka-secure"}
    assert list(document["channels"]) == ["staging.order", "staging.row"]
    assert "hunter2" not in json.dumps(document)


def test_publishes_stands_in_for_sends(shop, configure):
    configure(AGGREGATES=ROWS, PUBLISHES=["order"])
    assert asyncapi()["operations"]["publish.order"]["action"] == "send"
