"""Many lanes' rows are loaded together, and each lane still gets its own first rows."""

from random import Random

import pytest
from django.db import connection, transaction

from eventbus.consumer.config import subscriber_configs
from eventbus.consumer.router import Router
from eventbus.core.commands import LoadRows
from eventbus.core.records import Partition, Record
from eventbus.models import DeadLetter
from eventbus.store.claims import Claim
from eventbus.store.dead_letters import DeadLetterStore, stored_lanes

CLOCK = Partition("clock", 0)


@pytest.fixture
def store(rig):
    rig.configure(TENANT_HEADER="tenant")

    @rig.handler()
    def work(record: Record): ...

    (config,) = subscriber_configs()
    return DeadLetterStore(Claim("s", config.group, CLOCK, "default"), Router(config))


def park(store, keys):
    records = [
        Record(*CLOCK, offset, key.encode(), b"", [("tenant", key[:1].encode())], size=10)
        for offset, key in enumerate(keys)
    ]
    store.park(delivery for record in records for delivery in store.routes.route(record))


def load(store, keys, count, size=1000):
    pages = store.load([LoadRows(CLOCK, 1, key, count, size) for key in keys])
    return {key: page and [each.record.offset for each in page] for key, page in pages.items()}


@pytest.mark.parametrize("count", [1, 3, 50])
def test_short_and_long_lanes_each_get_their_first_rows(store, count):
    lengths = {f"k{n}": length for n, length in enumerate([0, 1, 2, 3, 4, 40, 300] * 3)}
    keys = [key for key, length in lengths.items() for _ in range(length)]
    Random(1).shuffle(keys)
    park(store, keys)
    assert load(store, lengths, count) == {
        key: [offset for offset, each in enumerate(keys) if each == key][:count] for key in lengths
    }


def test_a_page_ends_at_a_dead_letter_and_at_its_size(store):
    park(store, "aaabbbccc")
    DeadLetter.objects.filter(offset__in=[0, 4]).update(state="failed")
    assert load(store, "abc", 10, size=25) == {"a": None, "b": [3], "c": [6, 7]}


def test_the_queries_do_not_grow_with_the_lanes(store, django_assert_max_num_queries):
    keys = [f"k{number}" for number in range(200)]
    park(store, keys * 2)
    with django_assert_max_num_queries(2):
        assert len(load(store, keys, 4)) == 200


@pytest.mark.postgres
def test_a_load_reads_only_its_own_lanes_when_the_statistics_predate_the_backlog(store):
    def rows_read():
        cursor.execute(
            "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = %s",
            [DeadLetter._meta.db_table],
        )
        return cursor.fetchone()[0]

    keys = [f"k{number}" for number in range(5000)]
    with transaction.atomic(), connection.cursor() as cursor:
        park(store, "x")
        DeadLetter.objects.update(state="failed")
        cursor.execute(f"ANALYZE {DeadLetter._meta.db_table}")
        park(store, keys)
        before = rows_read()

        assert len(load(store, keys[:20], 4)) == 20

        assert rows_read() - before < 100


def test_the_next_owner_learns_each_lane_s_tenant_and_the_oldest_comes_first(store):
    park(store, ["b1", "a1", "a2", "a2"])
    found = stored_lanes([store])[store]
    assert list(found.released.items()) == [("b1", "b"), ("a1", "a"), ("a2", "a")]
    assert (found.rows, found.size, found.largest) == (4, 40, 10)


def test_a_parked_record_comes_back_as_it_was_and_parking_it_again_adds_no_row(store):
    """PostgreSQL gets the rows as JSON, which has no bytes and refuses some characters."""
    key, tenant = '\0"\\u0000 é %s'.encode() + b"\xff", b"\0'\xfe" * 200
    records = [
        Record(*CLOCK, 2**40, key, bytes(range(256)), [("tenant", tenant), ("a", None)], 7, 300),
        Record(*CLOCK, 2**40 + 1, None, None, [], -1, 0),
        Record(*CLOCK, 2**40 + 2, b"", b"", [], 0, 0),
    ]
    for _ in range(2):
        store.park(delivery for record in records for delivery in store.routes.route(record))
    rows = DeadLetter.objects.order_by("offset")
    assert [row.record for row in rows] == records
    assert [(row.state, row.holds_lane, len(row.peers)) for row in rows] == [("held", True, 1)] * 3
