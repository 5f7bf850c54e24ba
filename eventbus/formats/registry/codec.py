"""What each kind of schema implements."""

import re
from collections.abc import Collection, Sequence
from typing import Any, Protocol


class DecimalText(str):
    """The digits of a `Decimal`, which a schema may want as a string or as a number."""


class Codec(Protocol):
    """One schema, ready to use without the network. It may raise anything for bad input."""

    field_names: Sequence[str]
    """Of its first record or message. Empty for a schema of one plain value."""

    def decode(self, body: bytes, indexes: bytes | None) -> tuple[str | None, bytes]:
        """The schema's own name for the body, and the body as JSON.

        `indexes` is what followed the schema's id if that was in a header.
        """

    def encode(self, value: Any, names: Collection[str]) -> bytes:
        """What follows the schema's id, for parsed JSON.

        `names` choose, if the schema has several messages.
        """


def matching(full_names: Sequence[str], names: Collection[str]) -> int | None:
    """The position of the message that an event goes by: "order.paid" matches "x.OrderPaid"."""
    bare = {_bare(name) for name in names}
    exact = [i for i, full in enumerate(full_names) if full in names]
    alike = [i for i, full in enumerate(full_names) if _bare(full.rpartition(".")[2]) in bare]
    return next(iter(exact + alike), None)


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
