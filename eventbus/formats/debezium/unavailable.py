"""Matches the columns that the database did not log with a class's fields."""

from collections.abc import Collection, Sequence
from typing import Any

from msgspec import inspect as types

from eventbus.formats.base import Message
from eventbus.formats.coercion import Object, options_of, takes_none
from eventbus.formats.jsontext import quoted
from eventbus.formats.names import given_names

_MOST_NAMED = 10


def unavailable_fields(kind: types.Type, message: Message) -> frozenset[str]:
    """By their names in the class. For a row that is a dictionary, the columns' names."""
    classes = [each for each in options_of(kind) if isinstance(each, Object)]
    if not (classes and message.unavailable):
        return frozenset(message.unavailable)
    return frozenset(field.name for each in classes for field in _fields(each.fields, message))


def required_but_unavailable(
    fields: Sequence[types.Field], data: dict[str, Any], message: Message
) -> list[str]:
    """The fields that have no value and no default. `upgrade` may have given them a value."""
    if not message.unavailable:
        return []
    present = given_names(fields, data)
    return [
        field.name
        for field in _fields(fields, message)
        if field.required
        and field.encode_name not in present
        # Nobody takes a deleted row's None for a value to store. An update's None would erase one.
        and not (message.type == "d" and takes_none(field.type))
    ]


def unavailable_error(names: Sequence[str], message: Message) -> str:
    """The second half of a sentence, and then the fix."""
    listed = ", ".join(map(quoted, names[:_MOST_NAMED]))
    fix = "Give such fields defaults, or run ALTER TABLE ... REPLICA IDENTITY FULL."
    if message.type != "d":
        return f"the database did not log {listed}: it leaves out large unchanged values. {fix}"
    return (
        f"the database logged only the deleted row's key, and not {listed}. {fix} If the table "
        'has that already, set the aggregate\'s "REPLICA_IDENTITY" to "full".'
    )


def _fields(fields: Sequence[types.Field], message: Message) -> Collection[types.Field]:
    names = given_names(fields, message.unavailable)
    return [field for field in fields if field.encode_name in names]
