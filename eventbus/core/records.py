"""What a broker stores, and where."""

import zlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

Headers = Sequence[tuple[str, bytes | None]]


class Partition(NamedTuple):
    topic: str
    number: int

    def __str__(self) -> str:
        return f"{self.topic}[{self.number}]"


class Record(msgspec.Struct, frozen=True, gc=False):
    """One record of a partition, undecoded."""

    topic: str
    partition: int
    offset: int
    key: bytes | None
    value: bytes | None
    headers: Headers = ()
    timestamp: int = -1
    """Milliseconds since the epoch, or -1 if the record has none."""
    size: int = 0
    """Bytes of key and value, as back-pressure counts them."""


def fingerprint(record: Record) -> int:
    """Tells a record from another that took its offset after the topic was recreated."""
    parts = (record.timestamp, record.key, record.value, record.headers)
    return zlib.crc32(msgspec.msgpack.encode(parts))


class Checkpoint(msgspec.Struct, frozen=True):
    """What to commit for a partition. Everything below `level` is done."""

    level: int
    metadata: str = ""
    finished: Sequence[int] = ()
    """For a broker that acks each record: offsets finished since the last checkpoint, in order."""
