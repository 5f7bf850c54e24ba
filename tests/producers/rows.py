"""What the watched tables hold, and the classes that read it."""

import math
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import msgspec


class Address(msgspec.Struct, frozen=True):
    post_code: int


class OrderRow(msgspec.Struct, frozen=True, kw_only=True):
    id: int
    ref: UUID | None = None
    status: str | None = None
    total: Decimal | None = None
    quantity: int | None = None
    ratio: float | None = None
    paid: bool | None = None
    created: datetime | None = None
    due: date | None = None
    slot: time | None = None
    wait: timedelta | None = None
    meta: dict | None = None
    address: Address | None = None
    labels: dict[str, str | None] | None = None
    notes: str | None = None
    blob: bytes | None = None
    ip: str | None = None
    sizes: str | None = None
    tags: list[str] | None = None
    counts: list[int] | None = None
    refs: list[UUID] | None = None
    prices: list[Decimal] | None = None
    extras: list[dict] | None = None
    gift_note: str | None = None


class TicketRow(msgspec.Struct, frozen=True):
    id: UUID
    state: str | None = None
    tries: int | None = None
    seat: int | None = None


VALUES = {
    "ref": UUID(int=5),
    "status": "new",
    "total": Decimal("-12.50"),
    "quantity": 3,
    "ratio": math.inf,
    "paid": True,
    "created": datetime(2025, 3, 4, 9, 30, 0, 123456, UTC),
    "due": date(2025, 3, 11),
    "slot": time(14, 15, 0, 5),
    "wait": timedelta(days=400, minutes=90, microseconds=7),
    "meta": {"city": "Zürich", "sizes": [1, 2.5]},
    "address": Address(8001),
    "labels": {"a": "b", "none": None},
    "notes": "short",
    "blob": b"\0\xff",
    "ip": "192.0.2.1",
    "sizes": "[1,10)",
    "tags": ["a", "é"],
    "counts": [1],
    "refs": [UUID(int=1)],
    "prices": [Decimal("1.50")],
    "extras": [{"a": 1}],
}
