"""The journal's writer and table. tests/operations/timeline has what services record."""

import threading
import time
from datetime import timedelta

import pytest
from django.db import OperationalError
from django.db.models.functions import Now

from eventbus.conf import get_connection
from eventbus.models import JournalGap, JournalRow
from eventbus.store.journal import writer
from eventbus.store.journal.entries import EventFacts, JournalEntry, read_entry, write_entry
from eventbus.store.journal.table import JournalTable
from eventbus.store.journal.writer import Journal
from tests.waiting import wait_until

DAY = 86_400


@pytest.fixture
def table(settings, transactional_db, monkeypatch):
    own = {"URL": "memory://", "SERVICE": "shop"}
    settings.EVENTBUS = {"default": {**own, "JOURNAL_DAYS": 7}, "long": {**own, "JOURNAL_DAYS": 30}}
    monkeypatch.setattr(writer, "_WRITE_EVERY", 0.02)
    return JournalTable(get_connection())


@pytest.fixture
def open_journal(table):
    def open_journal(service="billing"):
        opened.append(Journal(get_connection(), service))
        return opened[-1]

    opened = []
    yield open_journal
    for journal in opened:
        if journal._service in journal._writer._services:
            journal.close()


def entry(id, age=0):
    return JournalEntry("done", time.time() - age, EventFacts(id, aggregate_id="o-1"))


def note(journal, *ids, size=0, **options):
    for id in ids:
        journal.note(lambda id=id: [entry(id)], 1, size, **options)


def ids_in(table):
    return [found.entry.event.id for found in reversed(table.newest("aggregate", "o-1", 100))]


def test_version_1_stays_readable_and_a_later_one_may_append_fields():
    stored = (
        b"\x92\x01\x9c\xa8retrying\xcb@\x00\x00\x00\x00\x00\x00\x00\x9d\xa2e1\xa4shop\xa6placed"
        b"\xa5order\xa3o-1\xa2c1\xa2e0\xa8t.orders\x03\x11\x00\x05\xc0\xa7billing\xa6charge\x02"
        b"\xcb?\xe0\x00\x00\x00\x00\x00\x00\xa4Boom\xc0\x00\xc2\xc0"
    )
    facts = EventFacts("e1", "shop", "placed", "order", "o-1", "c1", "e0", "t.orders", 3, 17, 0, 5)
    expected = JournalEntry("retrying", 2.0, facts, "billing", "charge", 2, 0.5, "Boom")

    assert read_entry(stored) == read_entry(write_entry(expected)) == expected
    assert read_entry(stored.replace(b"\x9c", b"\x9d", 1) + b"\x07") == expected
    assert read_entry(stored.replace(b"\x92\x01", b"\x92\x02", 1)) is read_entry(b"\xc1") is None


def test_the_key_of_an_id_never_changes(table):
    table.insert([table.row_of(entry("e1"))])

    keys = JournalRow.objects.values_list("journal", "event_key").get()
    assert keys == (1115786916946608601, 1901573799604079206)


def test_services_share_one_thread_and_a_clean_stop_leaves_no_gap(table, open_journal):
    first, second = open_journal("billing"), open_journal("the relay")
    note(first, "e1")
    first.close()
    note(second, "e2")
    assert [each.name for each in threading.enumerate()].count("eventbus-journal") == 1
    second.close()

    assert ids_in(table) == ["e1", "e2"]
    assert not JournalGap.objects.exists()
    assert "eventbus-journal" not in [each.name for each in threading.enumerate()]


def test_a_short_outage_loses_nothing_and_a_long_one_leaves_a_gap(
    table, open_journal, monkeypatch, caplog
):
    def refuse(self, rows):
        raise OperationalError("The server is away")

    monkeypatch.setattr(writer, "MAX_ENTRIES", 5)
    with monkeypatch.context() as outage:
        outage.setattr(JournalTable, "insert", refuse)
        journal = open_journal()
        wait_until(lambda: "cannot write to the database" in caplog.text)
        note(journal, "e1", "e2", "e3", "e4", "e5", "dropped", "dropped")
        note(journal, "failure", "dropped", is_failure=True)
    wait_until(table.gaps().exists)
    note(journal, "e6")
    journal.close()

    assert ids_in(table) == ["e1", "e2", "e3", "e4", "e5", "failure", "e6"]
    assert [*table.gaps().values_list("cause", "missed", "services")] == [("outage", 3, "billing")]
    assert "The journal is dropping entries" in caplog.text


def test_the_buffer_is_bounded_in_bytes_while_the_database_is_slow(
    table, open_journal, monkeypatch
):
    is_writing, may_go_on, insert = threading.Event(), threading.Event(), JournalTable.insert

    def slow(self, rows):
        is_writing.set()
        may_go_on.wait(60)
        insert(self, rows)

    monkeypatch.setattr(JournalTable, "insert", slow)
    journal = open_journal()
    assert is_writing.wait(60)
    note(journal, "e1", "e2", "dropped", size=32 * 2**20)
    may_go_on.set()
    journal.close()

    assert ids_in(table) == ["e1", "e2"]
    assert [*table.gaps().values_list("cause", "missed")] == [("overload", 1)]


def test_an_entry_that_cannot_be_made_is_a_gap_and_stops_no_other(table, open_journal):
    journal = open_journal()
    journal.note(lambda: [1 / 0], 1, 0)
    note(journal, "e1")
    journal.close()

    assert ids_in(table) == ["e1"]
    assert [gap.missed for gap in table.gaps()] == [1]


def test_a_writer_is_a_gap_only_once_it_has_fallen_silent(table, open_journal, monkeypatch):
    monkeypatch.setattr(writer, "_REPORT_EVERY", 600)
    journal = open_journal()
    wait_until(JournalGap.objects.exists)
    assert not table.gaps().exists()

    JournalGap.objects.update(expires_at=Now() - timedelta(seconds=5))
    table.tidy_gaps()
    (gap,) = table.gaps()
    assert (gap.cause, gap.until > gap.since) == ("unfinished", True)

    note(journal, "e1")
    wait_until(lambda: not table.gaps().exists())


def test_it_prunes_its_own_old_entries_and_gaps_in_batches(table, open_journal, monkeypatch):
    monkeypatch.setattr(writer, "ROWS_A_TRANSACTION", 2)
    other = JournalTable(get_connection("long"))
    table.insert(table.row_of(entry(f"old{n}", 8 * DAY)) for n in range(15))
    table.insert([table.row_of(entry("recent", 6 * DAY)), other.row_of(entry("other", 8 * DAY))])
    for number, age in enumerate([8 * DAY, 6 * DAY]):
        until = time.time() - age
        table.all_gaps.create(id=number, journal=table.id, since=0, until=until, missed=number)

    open_journal()

    wait_until(lambda: [gap.missed for gap in table.gaps()] == [1])
    assert (ids_in(table), ids_in(other)) == (["recent"], ["other"])
