"""The stored format of a schedule topic."""

import json
from datetime import UTC, datetime

import pytest

from eventbus.brokers.base import OutgoingRecord
from eventbus.scheduler.records import (
    MalformedScheduleError,
    read_due,
    read_record,
    write_schedule,
)

SAMPLE = {
    "action": "schedule",
    "version": 1,
    "at": "1970-01-01T01:00:01.5+01:00",
    "record": {
        "topic": "order",
        "key": "o-17",
        "headers": [["ce_id", "e1"], ["empty", None]],
        "value": {"base64": "AP8="},
    },
}


def test_the_stored_sample_of_version_1_is_read():
    value = json.dumps(SAMPLE).encode()
    assert read_due(value) == 1_500_000
    record = OutgoingRecord("order", b"o-17", b"\0\xff", [("ce_id", b"e1"), ("empty", None)])
    assert read_record(value) == record
    assert read_due(b'{"version": 1, "action": "cancel"}') is None


def test_version_1_is_written():
    due = datetime(1970, 1, 1, 0, 0, 1, tzinfo=UTC)
    value = write_schedule(due, OutgoingRecord("walk", None, b"\0\xff"))
    assert json.loads(value) == {
        "action": "schedule",
        "version": 1,
        "at": "1970-01-01T00:00:01Z",
        "record": {"topic": "walk", "key": None, "headers": [], "value": {"base64": "AP8="}},
    }


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"at": "2030-01-01T00:00:00"}, "timezone"),
        ({"at": "9999-12-31T23:59:59-12:00"}, "out of range"),
        ({"version": 2}, "It has version 2"),
        ({"version": 2, "action": "repeat"}, "It has version 2"),
        ({"action": "repeat"}, "repeat"),
        ({"record": {"topic": "a b", "value": ""}}, "topic"),
        ({"record": {"topic": "a", "value": {"base64": "!"}}}, "base64"),
        ({"record": {"topic": "a", "value": "\ud800"}}, "cannot be read"),
    ],
)
def test_a_malformed_value_names_its_cause(change, cause):
    with pytest.raises(MalformedScheduleError, match=cause):
        read_due(json.dumps(SAMPLE | change).encode())


@pytest.mark.parametrize("value", [b"", b"\xff", b"null", b'{"x":' + b"[" * 100_000])
def test_junk_is_malformed(value):
    with pytest.raises(MalformedScheduleError):
        read_due(value)
