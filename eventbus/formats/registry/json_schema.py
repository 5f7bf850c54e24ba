"""JSON Schema bodies, which are JSON already. They are validated as they are written."""

import json
from collections.abc import Collection, Iterator, Mapping
from decimal import Decimal
from typing import Any

import msgspec
from jsonschema import Draft7Validator, ValidationError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry, Resource
from referencing.jsonschema import DRAFT7

from eventbus.formats.jsontext import dump
from eventbus.formats.registry.codec import DecimalText

_Path = tuple[str | int, ...]


class JsonSchema:
    def __init__(self, text: str, references: Mapping[str, str]) -> None:
        schema = _exact(text)
        root = schema if isinstance(schema, dict) else {}
        self._title = root.get("title")
        self.field_names = list(root.get("properties", ()))
        # With a registry of its own, the validator never fetches a reference by its URL.
        known: Registry[Any] = Registry().with_resources(
            (name, Resource.from_contents(_exact(reference), DRAFT7))
            for name, reference in references.items()
        )
        self._validator = validator_for(schema, Draft7Validator)(schema, registry=known)

    def decode(self, body: bytes, indexes: bytes | None) -> tuple[str | None, bytes]:
        return self._title, body

    def encode(self, value: Any, names: Collection[str]) -> bytes:
        """A decimal is a string, as in our other formats, unless the schema wants a number."""
        body = dump(value)
        errors = list(self._validator.iter_errors(_exact(body)))
        if numbers := {path for error in errors for path in _wanted_as_numbers(error)}:
            body = dump(_with_numbers(value, numbers, ()))
            errors = list(self._validator.iter_errors(_exact(body)))
        if error := best_match(errors):
            raise ValueError(f"{error.message[:200]}, at `{error.json_path}`")
        return body


class _ExactNumber(Decimal):
    """As floats, 19.99 is no multiple of 0.01."""

    __repr__ = Decimal.__str__


def _exact(text: str | bytes) -> Any:
    def number(digits: str) -> int | Decimal:
        value = _ExactNumber(digits)
        # To JSON Schema, 12.0 is an integer.
        is_whole = value.adjusted() < 100 and value == value.to_integral_value()
        return int(value) if is_whole else value

    return json.loads(text, parse_float=number)


def _wanted_as_numbers(error: ValidationError) -> Iterator[_Path]:
    """Where a string stands, and the schema or one of its alternatives asks for a number."""
    if isinstance(error.instance, str) and error.validator in ("type", "enum", "const"):
        yield tuple(error.absolute_path)
    for inner in error.context or ():
        yield from _wanted_as_numbers(inner)


def _with_numbers(value: Any, paths: Collection[_Path], path: _Path) -> Any:
    if isinstance(value, dict):
        return {name: _with_numbers(item, paths, (*path, name)) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item, paths, (*path, place)) for place, item in enumerate(value)]
    if isinstance(value, DecimalText) and path in paths and Decimal(value).is_finite():
        return msgspec.Raw(str(value))
    return value
