"""Whole records with their right readings: our own, and ../shared/vectors.json if it is there."""

import base64
import json
from pathlib import Path

import pytest

from eventbus.formats import TOMBSTONE, DecodeError
from tests.formats.samples import format_of, read, record

FILES = [
    Path(__file__).with_name("vectors.json"),
    Path(__file__).parents[3] / "shared/vectors.json",
]
VECTORS = [each for file in FILES if file.exists() for each in json.loads(file.read_bytes())]
DETECTED = ("cloudevents", "eventuate", "spring")


def decoded(text):
    return None if text is None else base64.b64decode(text)


@pytest.mark.parametrize("vector", VECTORS, ids=lambda vector: vector["name"])
def test_a_vector_reads_as_expected(vector, request):
    settings = None
    if vector["format"] == "registry":
        registry = request.getfixturevalue("registry")
        settings = registry.settings
        for each in vector.get("schemas", ()):
            facts = {
                "id": each["id"],
                "guid": each["guid"],
                "serialized": each.get("descriptor_b64"),
            }
            registry.add(each["schema_type"], each["schema"], **facts)
    name = None if vector["format"] in DETECTED else vector["format"]
    format = format_of(name, registry=settings)
    headers = [(name, decoded(value)) for name, value in vector["headers"]]
    given = record(decoded(vector["value_b64"]), headers, decoded(vector["key_b64"]))

    if "expect_error" in vector:
        with pytest.raises(DecodeError):
            read(format, given)
        return
    for _ in ("the first time", "once the format has seen its like"):
        assert vector["expect"] == [
            {
                "aggregate_id": message.aggregate_id,
                "type": message.type or None,
                "id": message.id,
                "data": message.data and json.loads(message.data),
            }
            for message in read(format, given)
            if message.type != TOMBSTONE
        ]
