"""The statements that every step makes: it locks its saga, reads it, saves it, and adds history.

They are built once, because the ORM takes longer to build one than the database to run it. On
PostgreSQL they make two round trips in all.
"""

import contextlib
import functools
import uuid
from collections.abc import Sequence
from typing import Any

from django.db import OperationalError, connections
from django.db.models import Model, QuerySet
from django.db.models.signals import post_save, pre_save

from eventbus import clock
from eventbus.database.drivers import fetch_row
from eventbus.database.inserts import upsert
from eventbus.database.waits import (
    RESTORE_LOCK_TIMEOUT,
    SHORTEN_LOCK_TIMEOUT,
    is_lock_timeout,
    mysql_timeouts,
)
from eventbus.executors.failures import NotBegun
from eventbus.models import InboxEntry, KeptEvent, SagaHistoryEntry
from eventbus.models.sagas import instance_id
from eventbus.sagas.definition import SagaDefinition
from eventbus.sagas.model import Saga

_LOCK = f"SELECT {SHORTEN_LOCK_TIMEOUT}, pg_advisory_xact_lock(%s)"
_HAS_KEPT = f"SELECT EXISTS (SELECT 1 FROM {KeptEvent._meta.db_table} WHERE instance = %s)"
_HAS_KEPT_AND_RESTORE = f"{_HAS_KEPT}, {RESTORE_LOCK_TIMEOUT}"
_LOCKS = uuid.UUID("a3c1f0de-52b7-4e0c-8d55-7b9e1f4c6a20")
_ROW_LOCKS = {"postgresql": " FOR NO KEY UPDATE NOWAIT", "sqlite": ""}


class SagaLocked(NotBegun):
    """Another transaction has the saga, so the delivery waits. That uses up no attempt."""


def kept_events(definition: SagaDefinition, key: str) -> QuerySet[KeptEvent]:
    """In order of arrival."""
    return _of_instance(KeptEvent, definition, key)


def history(definition: SagaDefinition, key: str) -> QuerySet[SagaHistoryEntry]:
    """Oldest first."""
    return _of_instance(SagaHistoryEntry, definition, key)


def _of_instance(table: Any, definition: SagaDefinition, key: str) -> QuerySet[Any]:
    rows: QuerySet[Any] = table.objects.using(definition.database)
    # Without `saga`, which would tempt the database to walk the wrong index.
    return rows.filter(instance=instance_id(definition.name, key), key=key).order_by("pk")


class SagaRow:
    """One key's row, which may not exist yet, in the transaction that is open on this thread."""

    def __init__(self, definition: SagaDefinition, key: str) -> None:
        self._definition = definition
        self._key = key
        self.using = definition.database
        self.instance = instance_id(definition.name, key)
        self._connection = connections[self.using]
        self._sql = _statements(definition, self.using)

    def lock(self) -> tuple[Saga | None, bool]:
        """Locks the key until the transaction ends, or soon raises `SagaLocked`.

        Returns the saga, and whether it may have kept events. The row's lock alone would not do:
        an early event has no row to lock, and could be kept just after the start had looked.
        """
        try:
            if self._connection.vendor == "postgresql":
                return self._lock_on_postgresql()
            is_mysql = self._connection.vendor == "mysql"
            with mysql_timeouts(self._connection) if is_mysql else contextlib.nullcontext():
                # A row that is written and deleted again stays locked, and leaves nothing behind.
                entry = InboxEntry(uuid.uuid5(_LOCKS, str(self.instance)), clock.for_database())
                upsert(InboxEntry, [entry], self.using)
                InboxEntry.objects.using(self.using).filter(pk=entry.pk).delete()
                return self.load(), self._has_kept()
        except OperationalError as error:
            if not is_lock_timeout(error):
                raise
            name = self._definition.model.__name__
            raise SagaLocked(
                f"Another transaction has this {name}, as is usual when two of its events meet."
            ) from error

    def load(self) -> Saga | None:
        """Reads the saga, and locks its row against the project's other code."""
        values = fetch_row(self._connection, self._sql.select, [self._key])
        return None if values is None else self._saga_from(values)

    def save(self, saga: Saga, entry: dict[str, Any]) -> None:
        """Saves the saga, and adds `entry` to its history."""
        values = self._plain_values(saga)
        if values is None:
            saga.save(using=self.using)
            self.add_history(entry)
            return
        insert, more = self._history_insert(entry)
        both = f"WITH saved AS ({self._sql.update}) {insert}"
        fetch_row(self._connection, both, [*values, *more])

    def add_history(self, entry: dict[str, Any]) -> None:
        fetch_row(self._connection, *self._history_insert(entry))

    def _has_kept(self) -> bool:
        return fetch_row(self._connection, _HAS_KEPT, [self.instance]) == (True,)

    def _lock_on_postgresql(self) -> tuple[Saga | None, bool]:
        parameters = self.instance, self.instance, self._key
        found = fetch_row(self._connection, self._sql.lock_and_select, parameters)
        if found is None:
            found = fetch_row(self._connection, _HAS_KEPT_AND_RESTORE, [self.instance])
            return None, found is not None and found[0]
        return self._saga_from(found[2:]), found[0]

    def _saga_from(self, stored: Sequence[Any]) -> Saga:
        values = list(stored)
        for place, (converters, column) in self._sql.converters.items():
            for convert in converters:
                values[place] = convert(values[place], column, self._connection)
        saga: Saga = self._definition.model.from_db(self.using, self._sql.attributes, values)
        return saga

    def _plain_values(self, saga: Saga) -> list[Any] | None:
        """The parameters of the UPDATE, or None if `save()` would do any more than run that."""
        model = type(saga)
        if saga._state.adding or saga._state.fields_cache or not self._sql.saves_plainly:
            return None
        if model.save is not Model.save or model.save_base is not Model.save_base:
            return None
        if pre_save.has_listeners(model) or post_save.has_listeners(model):
            return None
        if any(hasattr(value, "resolve_expression") for value in vars(saga).values()):
            return None
        return [
            field.get_db_prep_save(field.pre_save(saga, False), self._connection)
            for field in self._sql.parameters
        ]

    def _history_insert(self, entry: dict[str, Any]) -> tuple[str, list[Any]]:
        at = self._connection.ops.adapt_datetimefield_value(clock.for_database())
        own = {"saga": self._definition.name, "key": self._key, "instance": self.instance, "at": at}
        values = entry | own
        return _insert(self.using, *values), list(values.values())


class _SagaStatements:
    """The SQL for one saga's table in one database."""

    def __init__(self, definition: SagaDefinition, using: str) -> None:
        options, connection = definition.model._meta, connections[using]
        query = QuerySet(definition.model).filter(key="key").order_by().query
        compiler: Any = query.get_compiler(using)
        self.select: str = compiler.as_sql()[0] + _ROW_LOCKS.get(connection.vendor, " FOR UPDATE")
        # The second statement begins after the wait, so it sees what was committed meanwhile.
        # It locks its tables, which a migration may hold, before it restores the step's timeout.
        row = self.select.removeprefix("SELECT")
        self.lock_and_select = f"{_LOCK}; {_HAS_KEPT_AND_RESTORE},{row}"
        columns = [column for column, _, _ in compiler.select]
        self.attributes = [column.target.attname for column in columns]
        self.converters = compiler.get_converters(columns)

        key = options.get_field("key")
        fields = [f for f in options.concrete_fields if not (f.primary_key or f.generated)]
        fields = [field for field in fields if field is not key]
        quote = connection.ops.quote_name
        changes = ", ".join(f"{quote(field.column)} = %s" for field in fields)
        self.update = f"UPDATE {quote(options.db_table)} SET {changes} WHERE {quote('key')} = %s"
        self.parameters = [*fields, key]
        self.saves_plainly = connection.vendor == "postgresql" and not any(
            hasattr(field, "get_placeholder") or hasattr(field, "get_placeholder_sql")
            for field in fields
        )


_statements = functools.cache(_SagaStatements)


@functools.cache
def _insert(using: str, *columns: str) -> str:
    names = ", ".join(map(connections[using].ops.quote_name, columns))
    places = ", ".join(["%s"] * len(columns))
    return f"INSERT INTO {SagaHistoryEntry._meta.db_table} ({names}) VALUES ({places})"
