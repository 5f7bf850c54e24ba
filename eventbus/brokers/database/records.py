"""Appends records, and reads them. Each read is a bounded range of the table's one index."""

import functools
import random
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import msgspec

from eventbus.brokers.base import BrokerError, OffsetRange, OutgoingRecord, partition_for
from eventbus.brokers.database import catalog
from eventbus.brokers.database.log import LockedLog
from eventbus.brokers.database.pool import LogConnection, listed
from eventbus.conf import Connection
from eventbus.core.records import Headers, PackedHeaders, Partition, Record
from eventbus.models.log import log_key

MOST_RANGES = 32
"""How many partitions one `read` may name."""
_LARGEST_RECORD = 1_000_000  # librdkafka's default, so that what fits here fits Kafka too.
_ROWS_A_STATEMENT = 300
# Escaping can double a value, and MySQL's smallest usual max_allowed_packet is 4 MiB.
_BYTES_A_STATEMENT = 1 << 20
# Larger values are read in a second query, which stops at the budget.
_SMALL_VALUE = 16_384
_LARGE_VALUES_BUDGET = 16 * 2**20
# A MessagePack map with entries begins with one of these.
_MAP_MARKERS = frozenset([*range(0x81, 0x90), 0xDE, 0xDF])

_encode = msgspec.msgpack.encode
_decode_pairs = msgspec.msgpack.Decoder(list[tuple[str, bytes | None]]).decode


@functools.lru_cache(maxsize=10_000)
def partition_id(partition: Partition) -> int:
    return log_key(*partition)


def size_of(record: OutgoingRecord) -> int:
    size = len(record.key or b"") + len(record.value or b"")
    return size + sum(len(name) + len(value or b"") for name, value in record.headers)


class Appender:
    """Appends for one connection, whose settings say what a new topic gets."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._largest = int(connection.options.get("message.max.bytes", _LARGEST_RECORD))

    def check(self, record: OutgoingRecord) -> None:
        """Raises `BrokerError` for a record that no log would take."""
        catalog.check(record.topic, {})
        if size_of(record) > self._largest:
            raise BrokerError(
                f'The record for "{record.topic}" is too large: over {self._largest} bytes.'
            )

    def append(self, log: LockedLog, records: Sequence[OutgoingRecord]) -> tuple[Partition, int]:
        """Appends all, or raises `BrokerError`. Returns the partition and offset of the last."""
        ranges = catalog.ensure(log, self._connection, {record.topic for record in records})
        counts, ends = catalog.partition_counts(ranges), log.new_ends
        places = []
        for record in records:
            partition = _partition_of(record, counts[record.topic])
            offset = ends.get(partition, ranges[partition].end)
            ends[partition] = offset + 1
            places.append((partition, offset))
        _advance(log)
        rows = [
            (f"({partition_id(partition):d},{offset:d},{log.locked_at:d},%s,%s,%s)", record)
            for (partition, offset), record in zip(places, records, strict=True)
        ]
        for values, parameters in _statements(rows):
            log.db.change(
                "INSERT INTO eventbus_logrecord (partition_id, log_offset, written_at, record_key, "
                f"value, headers) VALUES {','.join(values)}",
                parameters,
            )
        return places[-1]


def _partition_of(record: OutgoingRecord, count: int) -> Partition:
    number = record.partition
    if number is None:
        number = random.randrange(count) if record.key is None else partition_for(record.key, count)
    if not 0 <= number < count:
        raise BrokerError(f'The topic "{record.topic}" has no partition {number}.')
    return Partition(record.topic, number)


def _advance(log: LockedLog) -> None:
    ends = log.new_ends
    cases = " ".join(f"WHEN {partition_id(each):d} THEN {end:d}" for each, end in ends.items())
    log.db.change(
        f"UPDATE eventbus_logpartition SET end_offset = CASE id {cases} END, "
        f"sequence = {log.sequence:d} WHERE id IN {listed(map(partition_id, ends))}"
    )


def _statements(
    rows: Sequence[tuple[str, OutgoingRecord]],
) -> Iterator[tuple[list[str], list[bytes | None]]]:
    values: list[str] = []
    parameters: list[bytes | None] = []
    room = _BYTES_A_STATEMENT
    for value, record in rows:
        headers = _encode_headers(record.headers)
        size = len(record.key or b"") + len(record.value or b"") + len(headers)
        if values and (size > room or len(values) == _ROWS_A_STATEMENT):
            yield values, parameters
            values, parameters, room = [], [], _BYTES_A_STATEMENT
        values.append(value)
        parameters += (record.key, record.value, headers)
        room -= size
    yield values, parameters


def _encode_headers(headers: Headers) -> bytes:
    named = dict(headers)
    return _encode(named if named and len(named) == len(headers) else list(headers))


def read(
    db: LogConnection, ranges: Mapping[Partition, OffsetRange]
) -> dict[Partition, list[Record]]:
    """Returns each range's records in order. It stops early at many large ones."""
    partitions = {partition_id(partition): partition for partition in ranges}
    wanted = " OR ".join(
        f"(partition_id = {partition_id(partition):d} "
        f"AND log_offset >= {span.start:d} AND log_offset < {span.end:d})"
        for partition, span in ranges.items()
    )
    rows = db.rows(
        "SELECT partition_id, log_offset, written_at, record_key, headers, LENGTH(value), "
        f"CASE WHEN LENGTH(value) <= {_SMALL_VALUE} THEN value END "
        f"FROM eventbus_logrecord WHERE {wanted}"
    )
    rows = sorted(rows)
    large = _large_values(db, [row for row in rows if row[6] is None and row[5]])
    found: dict[Partition, list[Record]] = {partition: [] for partition in ranges}
    current = cut_short = None
    for id, offset, written_at, key, blob, size, value in rows:
        if id != current:
            current, (topic, number) = id, partitions[id]
            add = found[partitions[id]].append
        if value is None and size:
            value = large.get((id, offset))
            if value is None:
                cut_short = id
        if id == cut_short:
            continue
        headers: Any = PackedHeaders(blob) if blob[0] in _MAP_MARKERS else _decode_pairs(blob)
        size = (size or 0) + (len(key) if key else 0)
        add(Record(topic, number, offset, key, value, headers, written_at, size))
    return found


def _large_values(db: LogConnection, rows: Sequence[Any]) -> dict[tuple[int, int], bytes]:
    """Reads each partition's first large value, and as many more as the budget allows."""
    offsets: dict[int, list[int]] = {}
    share = _LARGE_VALUES_BUDGET // max(len({row[0] for row in rows}), 1)
    used: dict[int, int] = {}
    for id, offset, _, _, _, size, _ in rows:
        if used.get(id, 0) < share:
            used[id] = used.get(id, 0) + size
            offsets.setdefault(id, []).append(offset)
    if not offsets:
        return {}
    wanted = " OR ".join(
        f"(partition_id = {id:d} AND log_offset IN {listed(each)})" for id, each in offsets.items()
    )
    found = db.rows(
        f"SELECT partition_id, log_offset, value FROM eventbus_logrecord WHERE {wanted}"
    )
    return {(id, offset): value for id, offset, value in found}


def locate(db: LogConnection, partition: Partition, offset: int) -> tuple[OffsetRange, int]:
    """Returns the partition's range, and the first offset from `offset` on that has a record.

    If none has, that is the end. One statement, so that no append can come between the two.
    """
    id = partition_id(partition)
    rows = db.rows(
        f"SELECT start_offset, end_offset, ({_first('log_offset', id, offset)}) "
        f"FROM eventbus_logpartition WHERE id = {id:d}"
    )
    start, end, found = rows[0] if rows else (0, 0, None)
    return OffsetRange(start, end), end if found is None else found


def are_unchanged(db: LogConnection, seen: Mapping[Partition, tuple[int, int]]) -> bool:
    """Given an offset and its time for each partition, whether no other record can be there."""
    for partition, (offset, written_at) in seen.items():
        id = partition_id(partition)
        if not db.rows(
            f"SELECT 1 FROM eventbus_logpartition WHERE id = {id:d} AND end_offset > {offset:d} "
            f"AND NOT EXISTS(SELECT 1 FROM eventbus_logrecord WHERE partition_id = {id:d} "
            f"AND log_offset = {offset:d} AND written_at <> {written_at:d})"
        ):
            return False
    return True


def offset_at(db: LogConnection, partition: Partition, span: OffsetRange, time: int) -> int:
    """The first offset in `span` that was written at or after `time`, or its end.

    It bisects, since times never fall within a partition, and they have no index.
    """
    low, high = span.start, span.end
    while low < high:
        middle = (low + high) // 2
        rows = db.rows(_first("log_offset, written_at", partition_id(partition), middle))
        if rows and rows[0][1] < time:
            low = min(rows[0][0] + 1, high)
        else:
            high = middle
    return low


def time_at(db: LogConnection, partition: Partition, offset: int) -> int | None:
    """When the first record from `offset` on was written."""
    rows = db.rows(_first("written_at", partition_id(partition), offset))
    return rows[0][0] if rows else None


def milliseconds(time: datetime) -> int:
    return int(time.timestamp() * 1000)


def _first(columns: str, id: int, offset: int) -> str:
    return (
        f"SELECT {columns} FROM eventbus_logrecord WHERE partition_id = {id:d} "
        f"AND log_offset >= {offset:d} ORDER BY log_offset LIMIT 1"
    )
