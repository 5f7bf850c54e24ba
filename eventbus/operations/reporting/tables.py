"""What the console's tables have in common. Keys are stored, so they must never change."""

import uuid
from typing import TypeVar

import msgspec

T = TypeVar("T")

_GROUPS = uuid.UUID("0b6f3c52-7d0e-4b8a-9c41-5e2a8d17f6b3")


def group_id(group: str) -> uuid.UUID:
    return uuid.uuid5(_GROUPS, group)


def decode(document: bytes | memoryview, kind: type[T]) -> T | None:
    """None for a document of another version, as during a deploy."""
    try:
        return msgspec.json.decode(bytes(document), type=kind)
    except msgspec.DecodeError:
        return None
