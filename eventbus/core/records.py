"""What a broker stores, and where."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

Header = tuple[str, bytes | None]
Headers = Sequence[Header]
"""A record's headers: pairs of a name and its bytes or None."""

TypeHeaders = tuple[bytes | None, bytes | None]
"""The headers `ce_type` and `content-type`, which settle the type of a binary CloudEvent."""

_pack = msgspec.msgpack.encode
_unpack = msgspec.msgpack.Decoder(dict[str, bytes | None]).decode


@Sequence.register
class PackedHeaders(msgspec.Struct, gc=False, eq=False):
    """Headers with distinct names, as one MessagePack map.

    As a list, six headers are nineteen objects, and thousands of waiting records would outgrow
    the processor's cache.
    """

    packed: bytes

    def __iter__(self) -> Iterator[Header]:
        return iter(_unpack(self.packed).items())

    def __len__(self) -> int:
        return len(_unpack(self.packed))

    def __getitem__(self, index: Any) -> Any:
        return [*self][index]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and [*self] == [*other]

    def __repr__(self) -> str:
        return repr([*self])


def packed(headers: Headers) -> Headers:
    """As `PackedHeaders`, unless a name is repeated."""
    if headers and len(named := dict(headers)) == len(headers):
        return PackedHeaders(_pack(named))  # type: ignore[return-value]
    return headers


class Partition(NamedTuple):
    """One partition of a topic. It prints as `order[2]`."""

    topic: str
    """The topic's name on the broker."""
    number: int
    """Its place among the topic's partitions, from 0."""

    def __str__(self) -> str:
        return f"{self.topic}[{self.number}]"


class Record(msgspec.Struct, frozen=True, gc=False):
    """One record of a partition, undecoded. A handler annotated `Record` gets every one."""

    topic: str
    """The topic's name on the broker, with any `NAMESPACE`."""
    partition: int
    """The partition's number, from 0."""
    offset: int
    """The record's place in its partition."""
    key: bytes | None
    """The bytes that decide its partition and its order, if it has any."""
    value: bytes | None
    """Its content. None for a tombstone."""
    headers: Headers = ()
    """Pairs of a name and its bytes or None, in order. A name may be repeated."""
    timestamp: int = -1
    """Milliseconds since the epoch, or -1 if the record has none."""
    size: int = 0
    """Bytes of key and value, as back-pressure counts them."""


def unpacked(record: Record) -> Record:
    """With plain headers, for a record that is to be encoded or given to a user's code."""
    if isinstance(record.headers, PackedHeaders):
        return msgspec.structs.replace(record, headers=[*iter(record.headers)])
    return record


def key_text(key: bytes | None) -> str | None:
    return None if key is None else key.decode(errors="backslashreplace")


def fingerprint(record: Record) -> int:
    """A checksum, which tells a record from one at the same offset of a recreated topic."""
    parts = (record.timestamp, record.key, record.value, unpacked(record).headers)
    return zlib.crc32(msgspec.msgpack.encode(parts))


class Checkpoint(msgspec.Struct, frozen=True):
    """What to commit for a partition. Everything below `level` is done."""

    level: int
    """The offset at which the group is to go on."""
    metadata: str = ""
    """Text to store with the commit, and to give back in the next `Assignment`."""
    finished: Sequence[int] = ()
    """For a broker that acks each record: offsets finished since the last checkpoint, in order."""
