from hypothesis import given, settings
from hypothesis import strategies as st

from eventbus.core.buffer import RecordBuffer
from eventbus.core.records import Partition
from tests.core.bench import P0, P1, record


def holding(first, second):
    buffer = RecordBuffer()
    buffer.put(P0, [record(offset) for offset in first])
    buffer.put(P1, [record(offset) for offset in second])
    return buffer


def take(buffer, limit, room=lambda partition: 100):
    slices = buffer.take(limit, room).slices
    return [(each.partition.number, [r.offset for r in each.records]) for each in slices]


def test_a_remainder_goes_to_the_back_and_drains_with_no_new_fetch():
    buffer = holding([0, 1, 2], [7, 8, 9])
    assert take(buffer, 2) == [(0, [0, 1])]
    assert take(buffer, 2) == [(1, [7, 8])]
    assert take(buffer, 2) == [(0, [2]), (1, [9])]
    assert not buffer


def test_it_tells_the_last_offsets_and_the_count():
    taken = holding([0, 5], [7]).take(10, lambda partition: 10)
    assert ([each.last_offset for each in taken.slices], taken.total) == ([5, 7], 3)


def test_a_partition_gives_no_more_than_its_room():
    assert take(holding([0, 1], [7, 8]), 10, {P0: 0, P1: 1}.get) == [(1, [7])]


def test_a_blocked_partition_keeps_its_records_in_order():
    buffer = holding([1], [])
    buffer.block(P0)
    buffer.put(P0, [record(2)])
    buffer.put_back(P0, [record(0)])
    assert not buffer
    buffer.unblock(P0)
    assert take(buffer, 10) == [(0, [0, 1, 2])]


def test_a_dropped_partition_leaves_nothing_behind():
    buffer = holding([0], [7])
    buffer.block(P0)
    buffer.drop(P0)
    buffer.drop(P1)
    assert (bool(buffer), buffer.waiting(P0)) == (False, ())


MOVES = st.tuples(
    st.sampled_from(["put", "put", "take", "take", "block", "unblock"]),
    st.sampled_from([Partition("orders", number) for number in range(3)]),
    st.integers(0, 5),
)


@settings(derandomize=True, deadline=None, database=None, max_examples=150)
@given(st.lists(MOVES, max_size=40))
def test_it_agrees_with_plain_lists(moves):
    buffer, lists, ring, blocked, offsets = RecordBuffer(), {}, [], set(), iter(range(1_000))
    for move, partition, count in moves:
        waiting = lists.setdefault(partition, [])
        if move == "put":
            fresh = [next(offsets) for _ in range(count)]
            buffer.put(partition, [record(offset) for offset in fresh])
            waiting += fresh
        elif move == "take":
            expected, left = [], count
            while left and ring:
                turn = ring.pop(0)
                expected.append((turn.number, lists[turn][:left]))
                lists[turn], left = lists[turn][left:], max(0, left - len(lists[turn]))
            assert take(buffer, count) == expected
        else:
            getattr(buffer, move)(partition)
            blocked = blocked | {partition} if move == "block" else blocked - {partition}
        ring = [p for p in dict.fromkeys([*ring, *lists]) if lists[p] and p not in blocked]
        assert bool(buffer) == bool(ring)
