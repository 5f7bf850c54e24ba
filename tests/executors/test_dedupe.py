import contextlib
from concurrent.futures import Future
from datetime import timedelta
from io import StringIO
from uuid import uuid4

import pytest
from django.contrib.auth.models import Group
from django.core.management import call_command
from django.db import IntegrityError, OperationalError, connection, connections, transaction
from django.db.backends.postgresql.psycopg_any import IsolationLevel
from django.db.backends.utils import CursorWrapper
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from eventbus import Envelope, RetryPolicy
from eventbus.models import DeadLetter, InboxEntry
from eventbus.store import inbox
from tests.consumer.conftest import Tick
from tests.waiting import wait_until


def effect(text):
    Group.objects.create(name=f"{text} {uuid4()}")


def effects():
    return [
        name.rpartition(" ")[0]
        for name in Group.objects.order_by("pk").values_list("name", flat=True)
    ]


def test_a_failure_takes_the_inbox_row_back_with_the_writes(rig):
    """F10"""

    @rig.handler(dedupe=True, retry=RetryPolicy(delay=0))
    def work(envelope: Envelope[Tick]):
        effect(f"attempt {envelope.attempt}")
        assert envelope.attempt == 2

    rig.send("a", id="same")
    rig.send("a", id="same")
    rig.settle()

    assert effects() == ["attempt 2"]


def test_each_handler_and_each_source_counts_apart(rig):
    """F10"""
    for name in ("first", "second"):

        @rig.handler(dedupe=True, name=name)
        def work(envelope: Envelope[Tick]):
            effect(f"{envelope.handler} {envelope.source}")

    for source in ("/a", "/b", "/a"):
        rig.send("a", id="same", source=source)
    rig.settle()

    assert effects() == ["first /a", "second /a", "first /b", "second /b"]


def test_a_batch_gets_only_what_it_has_not_seen(rig):
    batches = []

    @rig.handler(dedupe=True, batch=10)
    def work(events: list[Tick]):
        batches.append([event.number for event in events])

    for number in (1, 2, 1):
        rig.send("a", number, id=str(number))
    rig.settle()
    for number in (2, 3, 1):
        rig.send("a", number, id=str(number))
    rig.settle()

    assert batches == [[1, 2], [3]]


def test_a_swallowed_database_error_does_not_pass_for_success(rig):
    @rig.handler(dedupe=True, retry=RetryPolicy(attempts=1))
    def work(event: Tick):
        with contextlib.suppress(IntegrityError):
            Group.objects.create(name="twice")
            Group.objects.create(name="twice")

    rig.send("a")
    rig.settle()

    assert "returned from a broken transaction" in DeadLetter.objects.get().error


def test_a_future_that_no_annotation_gave_away_is_refused(rig):
    @rig.handler(dedupe=True)
    def work(event: Tick):
        return Future()

    rig.send("a")
    rig.settle()

    assert "a future cannot hold a Django transaction" in DeadLetter.objects.get().error
    assert not InboxEntry.objects.exists()


@pytest.mark.parametrize("returning", [True, False])
def test_entering_says_which_keys_are_new(db, monkeypatch, returning):
    if not returning:
        monkeypatch.setattr(connection.features, "supports_update_conflicts_with_target", False)
    old, new = [uuid4() for _ in range(450)], uuid4()

    with transaction.atomic():
        assert inbox.enter(old, "default") == set(old)
        assert inbox.enter([*old, new, new], "default") == {new}


def test_a_handler_that_commits_its_inbox_row_and_then_fails_is_retried(rig):
    """On MySQL, a TRUNCATE or a CREATE TABLE commits in the same way."""

    @rig.handler(dedupe=True, retry=RetryPolicy(delay=0))
    def work(envelope: Envelope[Tick]):
        if envelope.attempt == 1:
            connection.connection.commit()
        assert envelope.attempt == 2
        effect("finished")

    rig.send("a")
    rig.settle()

    assert (effects(), InboxEntry.objects.count()) == (["finished"], 1)


def test_a_failed_attempt_withdraws_no_inbox_row_of_another_attempt(db):
    key, earlier = uuid4(), timezone.now() - timedelta(microseconds=1)
    inbox.enter([key], "default", earlier)

    inbox.withdraw([key], "default", timezone.now())

    assert InboxEntry.objects.get().handled_at == earlier


def test_prune_deletes_only_old_rows(db):
    ages = [timedelta(days=31)] * 2500 + [timedelta(days=29)]
    InboxEntry.objects.bulk_create(InboxEntry(uuid4(), timezone.now() - age) for age in ages)
    output = StringIO()

    call_command("eventbus", "prune", stdout=output)

    assert output.getvalue() == "Deleted 2,500 inbox rows older than 30 days.\n"
    assert InboxEntry.objects.count() == 1


def ask(query):
    with connection.cursor() as cursor:
        cursor.execute(query)
        return cursor.fetchone()[0]


def sent_since_begin(monkeypatch, key):
    """Enters the key in a new transaction, and returns what went through Django's cursor."""
    execute, statements = CursorWrapper._execute, []

    def noted(self, sql, *arguments):
        statements.append(sql)
        return execute(self, sql, *arguments)

    with monkeypatch.context() as patch, transaction.atomic():
        patch.setattr(CursorWrapper, "_execute", noted)
        assert inbox.enter([key], "default") == {key}
        transaction.set_rollback(True)
    assert not InboxEntry.objects.exists()
    return statements


@pytest.mark.postgres
def test_the_inbox_row_goes_with_the_begin_unless_someone_watches_the_cursor(
    transactional_db, monkeypatch
):
    if not hasattr(connection.Database, "pq"):
        pytest.skip("psycopg2 always uses the cursor")
    assert sent_since_begin(monkeypatch, uuid4()) == []

    with connection.execute_wrapper(lambda execute, *arguments: execute(*arguments)):
        assert len(sent_since_begin(monkeypatch, uuid4())) == 1
    with CaptureQueriesContext(connection):
        assert len(sent_since_begin(monkeypatch, uuid4())) == 1


@pytest.mark.postgres
def test_a_deduplicated_handler_gets_the_projects_isolation_level(rig, monkeypatch):
    options = {
        **connection.settings_dict["OPTIONS"],
        "isolation_level": IsolationLevel.SERIALIZABLE,
    }
    monkeypatch.setitem(connections.settings["default"], "OPTIONS", options)
    levels = []

    @rig.handler(dedupe=True)
    def work(event: Tick):
        levels.append(ask("SHOW transaction_isolation"))

    rig.send("a")
    rig.settle()

    assert levels == ["serializable"]


@pytest.mark.postgres
def test_entering_on_a_dropped_connection_is_an_operational_error(transactional_db):
    backend, other = ask("SELECT pg_backend_pid()"), connections.create_connection("default")
    with contextlib.closing(other), other.cursor() as cursor:
        cursor.execute("SELECT pg_terminate_backend(%s, 30000)", [backend])

    with pytest.raises(OperationalError), transaction.atomic():
        inbox.enter([uuid4()], "default")

    assert ask("SELECT pg_backend_pid()") != backend


@pytest.mark.postgres
def test_a_connection_that_refuses_the_inbox_row_as_read_only_is_replaced(rig, monkeypatch):
    monkeypatch.setitem(connections.settings["default"], "CONN_MAX_AGE", None)
    retry = RetryPolicy(attempts=2, delay=0)

    @rig.handler(subscriber={"concurrency": 1}, dedupe=True, retry=retry)
    def work(event: Tick):
        effect(event.number)
        if event.number == 0:
            connection.cursor().execute("SET SESSION CHARACTERISTICS AS TRANSACTION READ ONLY")

    rig.send("a", 0)
    rig.send("a", 1)
    rig.start()

    wait_until(lambda: effects() == ["0", "1"], 20)
