"""Seeded: what is written reads back, and no bytes raise anything but a decode error."""

import contextlib
import json
import random
from datetime import UTC, datetime
from decimal import Decimal

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from eventbus import Event
from eventbus.core.records import packed
from eventbus.formats import DecodeError
from eventbus.formats.context import event_time, lineage, text_headers
from eventbus.formats.limits import is_deeper
from eventbus.formats.payloads import decoder_for, encode_event
from tests.formats import samples
from tests.formats.samples import BINARY, ORDER, draft, format_of, read, record, written
from tests.formats.stand_in import ORDER_SCHEMAS, StandIn

seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
names = st.text(st.characters(exclude_categories=("C", "Z")), min_size=1, max_size=12)
documents = st.recursive(
    st.none() | st.integers() | st.text('[]{}"\\a'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('[]{}"\\'), inner),
    max_leaves=12,
)


class Sold(Event, aggregate="sale", name="sale.made", key="order_id"):
    order_id: str
    total: int
    note: str = ""


class Audited(Sold, name="sale.audited"):
    signed_at: datetime | None = None
    fees: dict[str, Decimal | None] = {}


@pytest.fixture(scope="module")
def formats():
    with contextlib.closing(StandIn()) as registry:
        made = {name: format_of(name) for name in (*WRITTEN[:4], "debezium", "debezium-outbox")}
        for kind, schema in ORDER_SCHEMAS.items():
            registry.add(kind, schema, kind)
            made[kind] = format_of("registry", registry=registry.settings, SUBJECT=kind)
        yield made


WRITTEN = ["cloudevents", "eventuate", "spring", "json", *ORDER_SCHEMAS]


@pytest.mark.parametrize("name", WRITTEN)
@seeded
@given(
    event=st.builds(Sold, total=st.integers(-(2**63), 2**63 - 1), note=st.text()),
    labels=st.tuples(names, names, names),
    key=st.none() | st.text(),
    time=st.datetimes(timezones=st.just(UTC)),
    ancestors=st.tuples(st.none() | names, st.none() | names),
    extra=st.dictionaries(names.map("x-".__add__), st.text(), max_size=2),
)
def test_what_is_written_reads_back(formats, name, event, labels, key, time, ancestors, extra):
    outgoing = draft(
        **dict(zip(("id", "source", "type"), labels, strict=True)),
        aggregate_id=key,
        time=time,
        data=encode_event(event),
        headers=extra,
        correlation_id=ancestors[0],
        causation_id=ancestors[1],
    )
    sent = written(formats[name], outgoing)
    (message,) = read(formats[name], sent)
    headers = text_headers(sent, message)
    assert decoder_for(Sold)(message) == event
    assert (message.id, message.source, message.type, message.aggregate_id) == (*labels, key)
    assert (event_time(sent, message), lineage(headers)) == (time, ancestors)
    assert extra.items() <= headers.items()


@seeded
@given(documents)
def test_depth_is_measured_exactly(document):
    def depth(value):
        if not isinstance(value, list | dict):
            return 0
        return 1 + max(map(depth, value.values() if isinstance(value, dict) else value), default=0)

    text = json.dumps([document]).encode()
    assert is_deeper(text, depth(document))
    assert not is_deeper(text, depth(document) + 1)


AUDITED = b'{"orderId":7,"total":"12","signed_at":"2025-03-04T09:30Z","fees":{"a":1.50}}'
COLUMN = {"field": "total", "name": "io.debezium.time.Date"}
SEEDS = {
    "cloudevents": [
        record(AUDITED, BINARY | {"ce_time": "2025-03-04T09:30:00Z", "ce_subject": "s"}),
        record(samples.structured(time="2025-03-04T09:30:00Z", subject=1)),
        record(samples.structured(data=None, data_base64="e30=")),
        record(samples.eventuate(DATE="Tue, 4 Mar 2025 09:30:00 GMT")),
        record(samples.multi_message(("a", samples.eventuate()), ("b", samples.eventuate()))),
        record(ORDER, {"__TypeId__": "t", "__Key_TypeId__": "s"}, '"o-1"'),
    ],
    "json": [record({"type": "t", "id": 1, "total": 1}), record(AUDITED, {"type": "t"})],
    "debezium": [
        record(samples.change("u", {"total": 1}, {"total": 2}), key={"id": 1}),
        record(
            {
                "schema": {"fields": [{"field": "after", "fields": [COLUMN]}]},
                "payload": samples.change("c", after={"total": 2}),
            },
            key={"schema": {"fields": [COLUMN]}, "payload": {"total": 1}},
        ),
    ],
    "debezium-outbox": [
        record({"schema": {}, "payload": {"payload": ORDER.decode(), "type": "t"}}, {"id": "1"}),
        record(json.dumps(ORDER.decode()), key='"o-1"'),
    ],
}
PIECES = [b"null", b"[]", b"{}", b'""', b"-1", b"1e999", b"9" * 30, b"true", b"\\ud800", b"\xff"]


def damaged(chance, whole):
    if whole is None or chance.random() < 0.05:
        return chance.choice([None, b"", chance.randbytes(chance.randrange(40))])
    if chance.random() < 0.4:
        with contextlib.suppress(ValueError):
            return json.dumps(regrown(chance, json.loads(whole))).encode()
    start = chance.randrange(len(whole) + 1)
    piece = chance.choice([b"", b" ", chance.randbytes(1), *PIECES])
    return whole[:start] + piece + whole[start + chance.randrange(6) :]


def regrown(chance, value):
    """Valid JSON, with one value of the wrong kind somewhere inside."""
    if isinstance(value, dict | list) and value and chance.random() < 0.85:
        place = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[place] = regrown(chance, value[place])
        return value
    return chance.choice([None, [], [{}], {}, {"a": 1}, "", "x", -1, 10**30, 1e300, True])


def variations(chance, seed, count):
    for size in range(len(seed.value)):
        yield msgspec.structs.replace(seed, value=seed.value[:size])
    for _ in range(count):
        key, value, headers = seed.key, seed.value, list(seed.headers)
        part = chance.random()
        if part < 0.3 and headers:
            name, text = headers.pop(chance.randrange(len(headers)))
            headers.append((chance.choice([name, name.upper()]), damaged(chance, text)))
        if 0.2 < part < 0.4:
            key = damaged(chance, key)
        if part > 0.35:
            value = damaged(chance, value)
        yield record(value, headers, key)


def outcome(format, given):
    try:
        return [
            (
                message.type,
                message.aggregate_id,
                message.id,
                message.source,
                *opened(given, message),
            )
            for message in read(format, given)
        ]
    except DecodeError as error:
        return str(error)


def opened(given, message):
    msgspec.msgpack.encode(message)
    lineage(text_headers(given, message))
    return event_time(given, message), decoder_for(None)(message), decoder_for(Audited)(message)


@pytest.mark.parametrize("name", [*SEEDS, *ORDER_SCHEMAS])
def test_damaged_records_give_events_or_a_decode_error(formats, name):
    chance, format = random.Random(name), formats[name]
    seeds = SEEDS.get(name) or [written(format, draft())]
    outcomes = [outcome(format, each) for seed in seeds for each in variations(chance, seed, 600)]
    assert {type(each) for each in outcomes} == {list, str}
    assert [] not in outcomes


def test_a_record_reads_the_same_whatever_was_read_before_it():
    chance, practised = random.Random(1), format_of()
    for each in variations(chance, SEEDS["cloudevents"][0], 2000):
        small = msgspec.structs.replace(each, headers=packed(each.headers))
        assert outcome(practised, small) == outcome(practised, each) == outcome(format_of(), each)
