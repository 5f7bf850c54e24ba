"""A row, without the stand-ins that Debezium writes for values that the database did not log."""

import base64
import hashlib
import re
from collections.abc import Collection
from typing import Any
from uuid import UUID

import msgspec

from eventbus.core.records import Record, key_text
from eventbus.formats.debezium.columns import LEFT_TO_THE_FIELD
from eventbus.formats.debezium.connect import field_schemas, opened, parsed_key, with_logical_types
from eventbus.formats.jsontext import dump

# Stands for a large value that an update left alone, which PostgreSQL keeps out of its log.
PLACEHOLDER = "__debezium_unavailable_value"
_BYTES = PLACEHOLDER.encode()
_TEXT_PLACEHOLDERS = (
    PLACEHOLDER,
    base64.b64encode(_BYTES).decode(),  # bytea
    dump({PLACEHOLDER: PLACEHOLDER}).decode(),  # hstore
)
_PLACEHOLDERS = (
    *_TEXT_PLACEHOLDERS,
    *([text] for text in _TEXT_PLACEHOLDERS),
    {PLACEHOLDER: PLACEHOLDER},  # hstore, as a map
    list(_BYTES),  # integer[]
    [str(UUID(bytes=hashlib.md5(_BYTES, usedforsecurity=False).digest(), version=3))],  # uuid[]
)
ENCODED_PLACEHOLDERS = tuple(dump(each) for each in _PLACEHOLDERS if PLACEHOLDER not in str(each))
"""The JSON of those that do not hold the placeholder's own text."""

# A stored timestamp has a fraction, even one of zeros, so this can only be a filler.
_EPOCH_FILLER = "1970-01-01T00:00:00Z"
_TEXT_FILLER = re.compile(
    r"|\{\}|AA==|0(\.0+|E-\d+)?|P0Y0M0DT0H0M0S|1970-01-01Z?|(1970-01-01T)?00:00:00(\.0+)?Z?"
)


class LoggedRow(msgspec.Struct, frozen=True):
    data: bytes | None
    unavailable: tuple[str, ...] = ()
    column_types: dict[str, str] | None = None
    """See `Message.column_types`."""


def logged_row(
    row: dict[str, Any], schema: Any, path: str, fillers: Collection[str] = ()
) -> LoggedRow:
    """The row as JSON, without its placeholders and the columns named in `fillers`."""
    known = {
        name: value
        for name, value in row.items()
        if name not in fillers and value not in _PLACEHOLDERS
    }
    return LoggedRow(
        data=dump(with_logical_types(known, schema, path)),
        unavailable=tuple(name for name in row if name not in known),
        column_types=None if schema is None else _column_types(schema),
    )


def filler_columns(
    row: dict[str, Any], schema: Any, record: Record, replica_identity: str | None
) -> Collection[str]:
    """The columns of a row that PostgreSQL deleted, if it logged only the key. Otherwise none.

    Debezium fills each of them with its column's default, with null, or with a zero of its type.
    The record does not say that it has, so without the setting this judges by the values.
    """
    keys = _key_columns(row, record)
    if replica_identity == "full" or not keys:
        return ()
    # A transformation adds fields such as "__deleted".
    others = dict.fromkeys(name for name in row if name not in keys and not name.startswith("__"))
    if replica_identity == "default":
        return others
    if schema is None and _EPOCH_FILLER in row.values():
        return others
    columns = field_schemas(schema)
    return others if all(_is_filler(row[name], columns.get(name, {})) for name in others) else ()


def _key_columns(row: dict[str, Any], record: Record) -> set[str]:
    key = opened(parsed_key(record))[0]
    if isinstance(key, dict):
        return key.keys() & row.keys()
    # A transformation has taken the one column out of the key.
    text = key_text(record.key) if key is None else str(key)
    return {name for name, value in row.items() if type(value) in (str, int) and str(value) == text}


def _is_filler(value: Any, column: dict[str, Any]) -> bool:
    if value is None or value == column.get("default"):
        return True
    if column.get("optional") or column.get("default") is not None:
        return False
    if isinstance(value, str):
        return bool(_TEXT_FILLER.fullmatch(value))
    return not value or value == {"scale": 0, "value": "AA=="}


def _column_types(schema: Any) -> dict[str, str]:
    found = {}
    for column, field in field_schemas(schema).items():
        items = field.get("items")
        name = items.get("name") if isinstance(items, dict) else field.get("name")
        if name in LEFT_TO_THE_FIELD:
            found[column] = name
    return found
