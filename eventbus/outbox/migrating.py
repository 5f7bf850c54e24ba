"""Publishing from a data migration, which may run before some or all of eventbus's own."""

from collections.abc import Sequence
from typing import Any

from django.db import DatabaseError, connections, transaction

from eventbus.declare.errors import ConfigurationError
from eventbus.models import OutboxRow

_TABLE = OutboxRow._meta.db_table
_POSTGRESQL_NO_TABLE, _MYSQL_NO_TABLE = "42P01", 1146

_migrating: set[str] = set()


def note_migration_start(*, using: str, **kwargs: Any) -> None:
    _migrating.add(using)


def note_migration_end(*, using: str, **kwargs: Any) -> None:
    _migrating.discard(using)


def insert_if_table_is_older(rows: Sequence[OutboxRow], database: str) -> bool:
    """During `migrate`, writes the rows to an outbox that lacks some of today's columns.

    So a migration that depends only on eventbus's first keeps working in later releases.
    """
    if database not in _migrating:
        return False
    connection = connections[database]
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT * FROM {_TABLE} WHERE 1 = 0")
        present = {column[0] for column in cursor.description}
    wanted = [field for field in OutboxRow._meta.fields if not field.primary_key]
    fields = [field for field in wanted if field.column in present]
    if fields == wanted:
        return False
    columns = ", ".join(connection.ops.quote_name(field.column or "") for field in fields)
    statement = f"INSERT INTO {_TABLE} ({columns}) VALUES ({', '.join(['%s'] * len(fields))})"
    with transaction.atomic(database, savepoint=False), connection.cursor() as cursor:
        for row in rows:
            values = [f.get_db_prep_save(getattr(row, f.attname), connection) for f in fields]
            cursor.execute(statement, values)
    return True


def missing_table_error(error: DatabaseError, database: str) -> ConfigurationError | None:
    """What to raise in place of `error`, if that says the outbox does not exist."""
    cause = error.__cause__
    state = getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None)
    is_missing = (
        state == _POSTGRESQL_NO_TABLE
        or error.args[:1] == (_MYSQL_NO_TABLE,)
        or str(error).startswith("no such table")
    )
    if not (is_missing and _TABLE in str(error)):
        return None
    option = "" if database == "default" else f" --database {database}"
    return ConfigurationError(
        "E023",
        f'The database "{database}" has no outbox yet, so nothing can be published there.',
        'If a migration is publishing, add ("eventbus", "0001_initial") to its dependencies. '
        f"Otherwise run: python manage.py migrate{option}",
    )
