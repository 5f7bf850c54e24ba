"""The statements that every step makes: it locks its saga, reads it, and adds to its history.

They are prepared once, because the ORM takes longer to build one than the database to run it.
"""

import contextlib
import functools
import uuid
from collections.abc import Iterator
from typing import Any

from django.db import OperationalError, connections
from django.db.models import QuerySet

from eventbus import clock
from eventbus.database.inserts import upsert
from eventbus.database.waits import is_lock_timeout, mysql_timeouts
from eventbus.executors.failures import NotBegun
from eventbus.models import InboxEntry, KeptEvent, SagaHistoryEntry
from eventbus.models.sagas import instance_id
from eventbus.sagas.definition import SagaDefinition
from eventbus.sagas.model import Saga

# Short, because a worker thread waits it out for each saga that a frozen peer has locked.
_LOCK_TIMEOUT = "50ms"
_LOCKS = uuid.UUID("a3c1f0de-52b7-4e0c-8d55-7b9e1f4c6a20")


class SagaLocked(NotBegun):
    """Another transaction has the saga, so the delivery waits. That uses up no attempt."""


def lock(definition: SagaDefinition, key: str, using: str) -> tuple[Saga | None, bool]:
    """Locks the key until the transaction ends. Returns the saga, and whether events may be kept.

    The row's lock alone would not do: an early event has no row to lock, and would be kept just
    after the saga's start had looked for kept events. It soon raises `SagaLocked`.
    """
    connection, instance = connections[using], instance_id(definition.name, key)
    with _as_saga_locked(definition):
        if connection.vendor == "postgresql":
            may_have_kept = _lock_on_postgresql(instance, using)
            return load(definition, key, using), may_have_kept
        is_mysql = connection.vendor == "mysql"
        with mysql_timeouts(connection) if is_mysql else contextlib.nullcontext():
            # A row that is written and deleted again stays locked, and leaves nothing behind.
            entry = InboxEntry(uuid.uuid5(_LOCKS, str(instance)), clock.for_database())
            upsert(InboxEntry, [entry], using)
            InboxEntry.objects.using(using).filter(pk=entry.pk).delete()
            return load(definition, key, using), True


def load(definition: SagaDefinition, key: str, using: str) -> Saga | None:
    """Reads the saga, and locks its row against the project's other code."""
    sql = _select(definition, using)
    found: list[Saga] = list(definition.model._base_manager.raw(sql, [key], using=using))
    return found[0] if found else None


def kept_events(definition: SagaDefinition, key: str) -> QuerySet[KeptEvent]:
    """In order of arrival."""
    return _of_instance(KeptEvent, definition, key)


def history(definition: SagaDefinition, key: str) -> QuerySet[SagaHistoryEntry]:
    """Oldest first."""
    return _of_instance(SagaHistoryEntry, definition, key)


def add_history(definition: SagaDefinition, key: str, using: str, **values: Any) -> None:
    connection = connections[using]
    values |= {
        "saga": definition.name,
        "key": key,
        "instance": instance_id(definition.name, key),
        "at": connection.ops.adapt_datetimefield_value(clock.for_database()),
    }
    with connection.cursor() as cursor:
        cursor.execute(_insert(using, *values), list(values.values()))


def _of_instance(table: Any, definition: SagaDefinition, key: str) -> QuerySet[Any]:
    rows: QuerySet[Any] = table.objects.using(definition.database)
    # Without `saga`, which would tempt the database to walk the wrong index.
    return rows.filter(instance=instance_id(definition.name, key), key=key).order_by("pk")


@contextlib.contextmanager
def _as_saga_locked(definition: SagaDefinition) -> Iterator[None]:
    try:
        yield
    except OperationalError as error:
        if not is_lock_timeout(error):
            raise
        raise SagaLocked(
            f"Another transaction has this {definition.model.__name__}: a slow step, perhaps."
        ) from error


def _lock_on_postgresql(instance: int, using: str) -> bool:
    """One round trip. The second statement begins after the wait, so it sees what was committed."""
    with connections[using].cursor() as cursor:
        # Several statements cannot take parameters, and `instance` is a number.
        cursor.execute(
            "SELECT set_config('eventbus.lock_timeout', current_setting('lock_timeout'), true), "
            f"set_config('lock_timeout', '{_LOCK_TIMEOUT}', true), "
            f"pg_advisory_xact_lock({instance:d}); "
            f"SELECT EXISTS (SELECT FROM {KeptEvent._meta.db_table} "
            f"WHERE instance = {instance:d}), "
            "set_config('lock_timeout', current_setting('eventbus.lock_timeout'), true)"
        )
        # psycopg2 has only the last statement's result.
        if hasattr(cursor.cursor, "pgresult"):
            cursor.nextset()
        return bool(cursor.fetchone()[0])


@functools.cache
def _select(definition: SagaDefinition, using: str) -> str:
    query = QuerySet(definition.model).filter(key="key").order_by().query
    sql: str = query.get_compiler(using).as_sql()[0]
    locking = {"postgresql": " FOR NO KEY UPDATE NOWAIT", "sqlite": ""}
    return sql + locking.get(connections[using].vendor, " FOR UPDATE")


@functools.cache
def _insert(using: str, *columns: str) -> str:
    names = ", ".join(map(connections[using].ops.quote_name, columns))
    places = ", ".join(["%s"] * len(columns))
    return f"INSERT INTO {SagaHistoryEntry._meta.db_table} ({names}) VALUES ({places})"
