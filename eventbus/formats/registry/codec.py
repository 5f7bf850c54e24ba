"""What each kind of schema implements, and the simplest kind: JSON Schema."""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

from jsonschema import Draft7Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.jsonschema import DRAFT7


class Codec(Protocol):
    """One schema, ready to use without the network. It may raise anything for bad input."""

    def decode(self, body: bytes, indexes: bytes | None) -> tuple[str | None, bytes]:
        """The schema's own name for the body, and the body as JSON.

        `indexes` is what followed the schema's id if that was in a header.
        """

    def encode(self, data: bytes, names: Collection[str]) -> bytes:
        """What follows the schema's id. `names` choose, if the schema has several messages."""


def matching(full_names: Sequence[str], names: Collection[str]) -> int | None:
    """The position of the message that an event goes by: "order.paid" matches "x.OrderPaid"."""
    bare = {_bare(name) for name in names}
    exact = [i for i, full in enumerate(full_names) if full in names]
    alike = [i for i, full in enumerate(full_names) if _bare(full.rpartition(".")[2]) in bare]
    return next(iter(exact + alike), None)


def _bare(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


class JsonSchema:
    def __init__(self, text: str, references: Mapping[str, str]) -> None:
        schema = json.loads(text)
        self._title = schema.get("title") if isinstance(schema, dict) else None
        # With a registry of its own, the validator never fetches a reference by its URL.
        known: Registry[Any] = Registry().with_resources(
            (name, Resource.from_contents(json.loads(reference), DRAFT7))
            for name, reference in references.items()
        )
        self._validator = validator_for(schema, Draft7Validator)(schema, registry=known)

    def decode(self, body: bytes, indexes: bytes | None) -> tuple[str | None, bytes]:
        return self._title, body

    def encode(self, data: bytes, names: Collection[str]) -> bytes:
        if error := best_match(self._validator.iter_errors(json.loads(data))):
            raise ValueError(f"{error.message[:200]}, at `{error.json_path}`")
        return data
