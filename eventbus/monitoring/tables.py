"""What the console's tables have in common. Keys are stored, so they must never change."""

import uuid
from collections.abc import Sequence
from typing import TypeVar

import msgspec
from django.db import connections, models

T = TypeVar("T")
M = TypeVar("M", bound=models.Model)

_GROUPS = uuid.UUID("0b6f3c52-7d0e-4b8a-9c41-5e2a8d17f6b3")


def group_id(group: str) -> uuid.UUID:
    return uuid.uuid5(_GROUPS, group)


def upsert(model: type[M], rows: Sequence[M], database: str) -> None:
    """In the order of their keys, so that two processes cannot deadlock."""
    names_conflict = connections[database].features.supports_update_conflicts_with_target
    model._default_manager.using(database).bulk_create(
        sorted(rows, key=lambda row: row.pk),
        update_conflicts=True,
        unique_fields=["pk"] if names_conflict else None,
        update_fields=[field.name for field in model._meta.fields if not field.primary_key],
    )


def decode(document: bytes | memoryview, kind: type[T]) -> T | None:
    """None for a document of another version, as during a deploy."""
    try:
        return msgspec.json.decode(bytes(document), type=kind)
    except msgspec.DecodeError:
        return None
