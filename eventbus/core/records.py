"""What a broker stores, and where."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

Header = tuple[str, bytes | None]
Headers = Sequence[Header]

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
    metadata: str = ""
    finished: Sequence[int] = ()
    """For a broker that acks each record: offsets finished since the last checkpoint, in order."""
