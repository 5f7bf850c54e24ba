"""Avro bodies, to and from JSON."""

import io
import json
from collections.abc import Collection, Iterator, Mapping
from datetime import date, datetime, time
from decimal import Decimal
from typing import Any

import fastavro
import msgspec
from fastavro import _read_py
from fastavro.validation import validate

from eventbus.formats.jsontext import Number, dump, quoted
from eventbus.formats.registry.codec import DecimalText, matching

_LOGICAL = {"timestamp": datetime, "local": datetime, "date": date, "time": time}


class Avro:
    def __init__(self, text: str, references: Mapping[str, str]) -> None:
        self._named: dict[str, Any] = {}
        for reference in references.values():
            fastavro.parse_schema(json.loads(reference), self._named)
        self._schema = self._inlined(fastavro.parse_schema(json.loads(text), self._named), set())
        self._branches = self._schema if isinstance(self._schema, list) else [self._schema]
        self._parsed = fastavro.parse_schema(self._schema)
        first = self._resolved(self._branches[0])
        self.field_names = [field["name"] for field in first.get("fields", ())]
        is_recursive = False
        for part in self._parts(self._schema, set()):
            if part["type"] == "array" and self._takes_no_bytes(part["items"], set()):
                raise ValueError("it has an array of empty items, which no size of record bounds")
            for field in part.get("fields", ()):
                is_recursive |= any(each is part for each in self._parts(field["type"], set()))
        # The compiled reader has no guard on its stack: deep data would kill the process.
        self._read: Any = (_read_py if is_recursive else fastavro).schemaless_reader

    def decode(self, body: bytes, indexes: bytes | None) -> tuple[str | None, bytes]:
        stream = io.BytesIO(body)
        try:
            value = self._read(stream, self._parsed)
        except (EOFError, IndexError) as error:
            raise ValueError("it is cut short, or was written with another schema") from error
        if stream.read(1):
            raise ValueError("it goes on past its last field")
        position = 0
        if isinstance(self._schema, list):
            position = int(self._read(io.BytesIO(body), "long"))
        return self._resolved(self._branches[position]).get("name"), dump(value)

    def encode(self, value: Any, names: Collection[str]) -> bytes:
        if isinstance(self._schema, list):
            branches = [self._resolved(branch) for branch in self._branches]
            position = matching([branch.get("name", "") for branch in branches], names)
            if position is None:
                raise ValueError("no record of its union has the event's name or an alias of it")
            value = branches[position]["name"], self._native(value, branches[position], "$")
        else:
            value = self._native(value, self._schema, "$")
        stream = io.BytesIO()
        fastavro.schemaless_writer(stream, self._parsed, value)
        return stream.getvalue()

    def _native(self, value: Any, schema: Any, path: str) -> Any:
        """JSON's value as the writer takes it. No field is dropped to make it fit."""
        if isinstance(schema, list):
            errors = []
            for branch in schema:
                try:
                    return self._native(value, branch, path)
                except ValueError as error:
                    errors.append(error)
            raise next((e for e in errors if not str(e).endswith("not null")), errors[0])
        schema = self._resolved(schema)
        kind = schema["type"]
        if kind == "record" and isinstance(value, dict):
            return self._record(value, schema, path)
        if kind == "array" and isinstance(value, list):
            return [self._native(item, schema["items"], f"{path}[...]") for item in value]
        if kind == "map" and isinstance(value, dict):
            return {k: self._native(v, schema["values"], f"{path}.{k}") for k, v in value.items()}
        try:
            native = _scalar(value, schema)
            if kind not in ("record", "array", "map") and validate(
                native, schema, raise_errors=False
            ):
                return native
        except (ValueError, ArithmeticError, TypeError):
            pass
        raise ValueError(f"`{path}` is {quoted(value)}, not {schema.get('logicalType', kind)}")

    def _record(self, value: dict[str, Any], schema: Any, path: str) -> dict[str, Any]:
        fields = {field["name"]: field for field in schema["fields"]}
        for name, item in value.items():
            if name not in fields and item is not None:
                raise ValueError(f"it has no field for `{path}.{name}`")
        return {
            name: self._native(value.get(name), field["type"], f"{path}.{name}")
            for name, field in fields.items()
            if name in value or "default" not in field
        }

    def _resolved(self, schema: Any) -> Any:
        return self._named.get(schema, {"type": schema}) if isinstance(schema, str) else schema

    def _inlined(self, schema: Any, defined: set[str]) -> Any:
        """The schema with each referenced type spelt out where it is first used."""
        if isinstance(schema, list):
            return [self._inlined(branch, defined) for branch in schema]
        if isinstance(schema, str) and (schema in defined or schema not in self._named):
            return schema
        part = {k: v for k, v in self._resolved(schema).items() if not k.startswith("__")}
        if name := part.get("name"):
            defined.add(name)
            self._named[name] = part
        for inner in {"items", "values"} & part.keys():
            part[inner] = self._inlined(part[inner], defined)
        if "fields" in part:
            part["fields"] = [
                {**field, "type": self._inlined(field["type"], defined)} for field in part["fields"]
            ]
        return part

    def _parts(self, schema: Any, seen: set[int]) -> Iterator[dict[str, Any]]:
        if isinstance(schema, list):
            inner = schema
        elif (isinstance(schema, dict) or schema in self._named) and (
            id(part := self._resolved(schema)) not in seen
        ):
            seen.add(id(part))
            yield part
            inner = [part[name] for name in ("items", "values") if name in part]
            inner += [field["type"] for field in part.get("fields", ())]
        else:
            return
        for each in inner:
            yield from self._parts(each, seen)

    def _takes_no_bytes(self, schema: Any, within: set[str]) -> bool:
        if isinstance(schema, list):
            return False
        part = self._resolved(schema)
        if part["type"] == "record" and part["name"] not in within:
            within = within | {part["name"]}
            return all(self._takes_no_bytes(field["type"], within) for field in part["fields"])
        return bool(part["type"] == "null" or part.get("size") == 0)


def _scalar(value: Any, schema: dict[str, Any]) -> Any:
    logical = schema.get("logicalType", "")
    if logical == "decimal":
        return Decimal(value.digits if isinstance(value, Number) else value)
    if isinstance(value, str) and (kind := _LOGICAL.get(logical.partition("-")[0])):
        moment: Any = msgspec.convert(value, kind)
        if isinstance(moment, datetime) and (moment.tzinfo is None) != logical.startswith("local"):
            raise ValueError("the writer would assume this machine's time zone")
        return moment
    if schema["type"] in ("bytes", "fixed"):
        return msgspec.convert(value, bytes)
    if isinstance(value, DecimalText):
        return _decimal(value, schema["type"])
    return float(value) if isinstance(value, Number) else value


def _decimal(digits: str, kind: str) -> Any:
    number = Decimal(digits)
    if kind in ("int", "long") and number == int(number):
        return int(number)
    # A number that the double would round is not written.
    if kind == "double" and Decimal(repr(float(number))) == number:
        return float(number)
    return str(digits)
