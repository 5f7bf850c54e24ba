"""The relay's changes to outbox rows. Call these inside a transaction.

They name each row by its id. Given the choice, MySQL scans instead, and then waits for every row
that a publisher has written but not yet committed, whatever its aggregate.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

from django.db import DatabaseError, connections

from eventbus.models import OutboxRow

T = TypeVar("T")

State = OutboxRow.State

# Below SQLite's limit on parameters, and the length at which MariaDB turns a list into a join.
_VALUES_A_STATEMENT = 900


class NotWritten(DatabaseError):
    """A statement succeeded, but did not change all of its rows."""

    def __init__(self, verb: str, changed: int, expected: int) -> None:
        super().__init__(
            f"Only {changed:,} of {expected:,} outbox rows were {verb}. If this lasts, look for a "
            f"trigger or a row security policy on {OutboxRow._meta.db_table}."
        )


def delete_rows(database: str, ids: Sequence[int], states: Sequence[State]) -> int:
    """Deletes those that are in one of `states`, and returns how many."""
    verb = "DELETE o FROM" if connections[database].vendor == "mysql" else "DELETE FROM"
    return _execute(database, f"{verb} {_table(database)}", [], ids, states)


def update_rows(database: str, ids: Sequence[int], states: Sequence[State], **fields: Any) -> None:
    """Raises `NotWritten` unless every one of the rows was in one of `states`, and is changed."""
    connection = connections[database]
    assignments = ", ".join(f"{connection.ops.quote_name(name)} = %s" for name in fields)
    values = []
    for name, value in fields.items():
        field: Any = OutboxRow._meta.get_field(name)
        values.append(field.get_db_prep_save(value, connection))
    statement = f"UPDATE {_table(database)} SET {assignments}"
    if (changed := _execute(database, statement, values, ids, states)) != len(ids):
        raise NotWritten("updated", changed, len(ids))


def slices(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """As many as one statement may name."""
    for first in range(0, len(values), _VALUES_A_STATEMENT):
        yield values[first : first + _VALUES_A_STATEMENT]


def _table(database: str) -> str:
    if connections[database].vendor == "mysql":
        return f"{OutboxRow._meta.db_table} o FORCE INDEX (PRIMARY)"
    return OutboxRow._meta.db_table


def _execute(
    database: str, statement: str, values: list[Any], ids: Sequence[int], states: Sequence[State]
) -> int:
    changed, allowed = 0, ",".join(f"{state:d}" for state in states)
    with connections[database].cursor() as cursor:
        for some in slices(ids):
            # "+ 0" keeps the planner from choosing an index on the state.
            condition = f"id IN ({','.join(map(str, some))}) AND state + 0 IN ({allowed})"
            cursor.execute(f"{statement} WHERE {condition}", values or None)
            changed += cursor.rowcount
    return changed
