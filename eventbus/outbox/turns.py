"""How topics, and the tenants of each topic, take turns when the outbox has a backlog.

The relay always reads the oldest rows. When more are waiting than it reads, `TurnTaker` adds the
first rows of other topics and tenants. It finds them in the index on `OutboxRow.turn_key`, in a
bounded number of queries, and remembers only where it stopped in each topic.
"""

import functools
import hashlib
from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from typing import NamedTuple

from eventbus.database.plans import read_in_index_order
from eventbus.models import OutboxRow

# A key is three hashes: of the channel, the topic and the tenant. So one topic's keys are a range.
_CHANNEL_BITS, _TOPIC_BITS, _TENANT_BITS = 12, 24, 26
_KEYS_A_TOPIC = 1 << _TENANT_BITS
_KEYS_A_CHANNEL = _KEYS_A_TOPIC << _TOPIC_BITS
_TOPICS_A_PASS = 10
_PAGES_A_PASS = 20

_TABLE = OutboxRow._meta.db_table
_READY = f"{OutboxRow.State.READY:d}"


def turn_key(channel: str, topic: str, tenant: str | None) -> int:
    """Two names with the same hash share a turn, and nothing worse happens."""
    key = _hash(channel, _CHANNEL_BITS) * _KEYS_A_CHANNEL
    key += _hash(topic, _TOPIC_BITS) * _KEYS_A_TOPIC
    return key + (_hash(tenant, _TENANT_BITS) if tenant else 0)


@functools.lru_cache(maxsize=256)
def _hash(name: str, bits: int) -> int:
    digest = hashlib.blake2b(name.encode(errors="backslashreplace"), digest_size=4).digest()
    return int.from_bytes(digest) >> (32 - bits)


class _IndexEntry(NamedTuple):
    turn_key: int
    id: int
    lane: int


class TurnTaker:
    """Chooses among one channel's ready rows. It only reads."""

    def __init__(self, channel: str, database: str) -> None:
        self._channel = channel
        self._database = database
        self._first_key = _hash(channel, _CHANNEL_BITS) * _KEYS_A_CHANNEL
        self._next_topic = self._first_key
        self._next_tenant: dict[int, int] = {}
        """By a topic's first key, the key at which its next turn begins."""

    def choose(
        self, most: int, skip_topics: Collection[str], skip_lanes: Collection[int]
    ) -> list[int]:
        """About `most` ids at most, in turn order: for each lane, an unbroken run from its first.

        A tenant whose first rows are in `skip_lanes`, being sent already, has had its turn.
        """
        skipped = {turn_key(self._channel, topic, None) for topic in skip_topics}
        page_size = max(1, most // _PAGES_A_PASS)
        topics = deque(self._pages(t, page_size) for t in self._topics() if t not in skipped)
        chosen: dict[int, list[_IndexEntry]] = defaultdict(list)
        have_more, pages_left = [], _PAGES_A_PASS
        while topics and pages_left:
            pages = topics.popleft()
            if (page := next(pages, None)) is None:
                continue
            topics.append(pages)
            pages_left -= 1
            for entry in page:
                if entry.lane not in skip_lanes:
                    chosen[entry.turn_key].append(entry)
            if len(page) == page_size and page[-1].lane not in skip_lanes:
                have_more.append(page[-1].turn_key)
        # The room that is left is shared among those that a page has cut short.
        room = most - sum(map(len, chosen.values()))
        if have_more and (share := room // len(have_more)) >= page_size:
            for key in have_more:
                # Two keys, since MariaDB takes a range of one for an equality.
                longer = self._read(key, key + 1, len(chosen[key]) + share)
                chosen[key] = [e for e in longer if e.turn_key == key and e.lane not in skip_lanes]
        return self._in_lane_order(list(chosen.values()))

    def _topics(self) -> list[int]:
        """The first keys of the next few topics that have rows."""
        found: list[int] = []
        last_key = self._first_key + _KEYS_A_CHANNEL - 1
        for first, last in _ring(self._first_key, self._next_topic, last_key):
            while first <= last and (entries := self._read(first, last, 1)):
                found.append(entries[0].turn_key // _KEYS_A_TOPIC * _KEYS_A_TOPIC)
                first = found[-1] + _KEYS_A_TOPIC
                if len(found) == _TOPICS_A_PASS:
                    self._next_topic = first
                    return found
        self._next_topic = self._first_key
        return found

    def _pages(self, topic: int, size: int) -> Iterator[list[_IndexEntry]]:
        """Goes once round the topic's tenants. Each page begins at a new tenant, and is a query."""
        start = self._next_tenant.get(topic, topic)
        for first, last in _ring(topic, start, topic + _KEYS_A_TOPIC - 1):
            while first <= last:
                page = self._read(first, last, size)
                first = (page[-1].turn_key if len(page) == size else last) + 1
                self._next_tenant[topic] = first
                yield page
        del self._next_tenant[topic]

    def _in_lane_order(self, turns: list[list[_IndexEntry]]) -> list[int]:
        """Interleaves the turns, and leaves out every row that would overtake one of its lane.

        An aggregate's rows may be of several tenants. A row that a chosen one waits for is taken
        too, so that it does not keep that tenant waiting for another's backlog.
        """
        entries = sorted(
            (entry.id, entry.lane, place) for turn in turns for place, entry in enumerate(turn)
        )
        if not entries:
            return []
        first_left_out = self._first_rows_besides(
            {lane for _, lane, _ in entries}, [id for id, _, _ in entries]
        )
        places: dict[int, int] = {}
        lane_places: dict[int, int] = {}
        for id, lane, place in entries:
            sendable = min(id, first_left_out.get(lane, id))
            lane_places[lane] = max(place, lane_places.get(lane, 0))
            places.setdefault(sendable, lane_places[lane])
        return sorted(places, key=lambda id: (places[id], id))

    def _read(self, first_key: int, last_key: int, limit: int) -> list[_IndexEntry]:
        # Only ranges, and no channel: given an equality, SQLite and MariaDB sort a key's rows, and
        # PostgreSQL may take another index. No state is below READY.
        found = read_in_index_order(
            self._database,
            f"SELECT turn_key, id, lane FROM {_TABLE} WHERE state <= {_READY} AND turn_key BETWEEN "
            f"{first_key:d} AND {last_key:d} ORDER BY turn_key, state, id LIMIT {limit:d}",
        )
        return [_IndexEntry(*columns) for columns in found]

    def _first_rows_besides(self, lanes: Collection[int], ids: Collection[int]) -> dict[int, int]:
        """By lane, the lowest id of a ready row that is not among `ids`."""
        # "+ 0" keeps the planner on the index of lanes.
        found = read_in_index_order(
            self._database,
            f"SELECT lane, MIN(id) FROM {_TABLE} WHERE lane IN ({listed(lanes)}) "
            f"AND state + 0 = {_READY} AND id + 0 NOT IN ({listed(ids)}) GROUP BY lane",
        )
        return dict(found)


def listed(numbers: Collection[int]) -> str:
    """For SQL's IN. SQLite limits the number of parameters, but not of literals."""
    return ",".join(map(str, numbers))


def _ring(first: int, start: int, last: int) -> list[tuple[int, int]]:
    """The range from `first` to `last` as two, of which the first begins at `start`."""
    return [(start, last), (first, start - 1)]
