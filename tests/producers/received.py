"""Lets a `Site`'s handlers show the test whole events, where a note has only an id and a step."""

import os
from pathlib import Path

import msgspec


class Received(msgspec.Struct):
    aggregate: str
    id: str | None
    type: str
    partition: int
    event: msgspec.Raw

    def read_as(self, cls):
        return msgspec.msgpack.decode(self.event, type=cls)


def keep(envelope):
    event = msgspec.Raw(msgspec.msgpack.encode(envelope.event))
    place = envelope.aggregate_type, envelope.aggregate_id, envelope.type, envelope.partition
    line = msgspec.msgpack.encode(Received(*place, event)).hex().encode() + b"\n"
    with (Path(os.environ["SITE_FOLDER"]) / "received").open("ab", buffering=0) as file:
        file.write(line)


def received(site, aggregate):
    """In the order handled."""
    lines = (site.folder / "received").read_text().split()
    found = (msgspec.msgpack.decode(bytes.fromhex(line), type=Received) for line in lines)
    return [each for each in found if each.aggregate == aggregate]
