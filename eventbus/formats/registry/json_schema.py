"""JSON bodies: checked against their schema when written, and by the event's class when read."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from jsonschema import Draft7Validator
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.jsonschema import DRAFT7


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
