"""Inserts of many rows, in statements that no server finds too large."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import msgspec
from django.db import connections, models, transaction

M = TypeVar("M", bound=models.Model)
T = TypeVar("T")

_ROWS_A_STATEMENT = 500
# Escaping can double a value, and MySQL's smallest usual max_allowed_packet is 4 MiB.
_BYTES_A_STATEMENT = 1 << 20


def insert(rows: Sequence[M], using: str, *, unless_same: str | None = None) -> None:
    """Writes all of the rows or none.

    `unless_same` names a unique field: a row whose value of it exists is left out. Outside
    PostgreSQL, one that another transaction writes at that very moment raises `IntegrityError`.
    """
    if not rows:
        return
    table = type(rows[0])._default_manager.using(using)
    with transaction.atomic(using, savepoint=False):
        for batch in _batches(rows, lambda row: vars(row).values()):
            if unless_same is None:
                table.bulk_create(batch)
            elif connections[using].vendor == "postgresql":
                table.bulk_create(batch, ignore_conflicts=True)
            else:
                # Here `ignore_conflicts` would hide other errors too, and lose the row.
                new = {getattr(row, unless_same): row for row in batch}
                same = table.filter(**{f"{unless_same}__in": list(new)})
                existing = set(same.values_list(unless_same, flat=True))
                table.bulk_create([row for key, row in new.items() if key not in existing])


def insert_values(
    model: type[M], rows: Sequence[dict[str, Any]], using: str, *, unless_same: str
) -> None:
    """Like `insert`, for rows that are given as the values of the same fields.

    PostgreSQL gets them as one JSON parameter, which costs the client a tenth of `bulk_create`.
    The fields that are left out must have plain defaults.
    """
    connection = connections[using]
    if not rows or connection.vendor != "postgresql":
        insert([model(**row) for row in rows], using, unless_same=unless_same)
        return
    fields, quote = [f for f in model._meta.fields if not f.primary_key], connection.ops.quote_name
    defaults = {
        field.attname: field.get_default() for field in fields if field.attname not in rows[0]
    }
    binary = [field.attname for field in fields if isinstance(field, models.BinaryField)]
    table, columns = quote(model._meta.db_table), ", ".join(quote(f.attname) for f in fields)
    statement = (
        f"INSERT INTO {table} ({columns}) SELECT {columns} "
        f"FROM json_populate_recordset(NULL::{table}, %s::json) ON CONFLICT DO NOTHING"
    )
    with transaction.atomic(using, savepoint=False), connection.cursor() as cursor:
        for batch in _batches(rows, lambda row: map(row.get, binary)):
            whole = [defaults | row for row in batch]
            for row in whole:
                row |= {name: "\\x" + row[name].hex() for name in binary if row[name] is not None}
            cursor.execute(statement, [msgspec.json.encode(whole).decode()])


def upsert(model: type[M], rows: Sequence[M], using: str) -> None:
    """Inserts or overwrites, in the order of the keys so that two writers cannot deadlock."""
    names_conflict = connections[using].features.supports_update_conflicts_with_target
    model._default_manager.using(using).bulk_create(
        sorted(rows, key=lambda row: row.pk),
        update_conflicts=True,
        unique_fields=["pk"] if names_conflict else None,
        update_fields=[field.name for field in model._meta.fields if not field.primary_key],
    )


def _batches(rows: Sequence[T], values: Callable[[T], Iterable[Any]]) -> Iterator[list[T]]:
    batch: list[T] = []
    room = _BYTES_A_STATEMENT
    for row in rows:
        size = sum(len(each) for each in values(row) if isinstance(each, bytes | str))
        if batch and (size > room or len(batch) == _ROWS_A_STATEMENT):
            yield batch
            batch, room = [], _BYTES_A_STATEMENT
        batch.append(row)
        room -= size
    yield batch
