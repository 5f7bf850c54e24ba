"""Protobuf bodies, to and from JSON."""

import importlib
import io
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

import fastavro
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from eventbus.formats.jsontext import dump
from eventbus.formats.registry.codec import DecimalText, matching
from eventbus.formats.registry.proto_text import descriptors

_ROOT = "eventbus-root.proto"
_DECIMAL = "confluent.type.Decimal"
# The registry leaves these imports out of a schema's references.
_BUNDLED = {
    "google/": "google.",
    "confluent/": "confluent_kafka.schema_registry.confluent.",
}


class Protobuf:
    """Its texts are file descriptors in base64, or .proto text from a registry that has none."""

    def __init__(self, text: str, references: Mapping[str, str]) -> None:
        self._pool = descriptor_pool.DescriptorPool()
        self._files = descriptors({**references, _ROOT: text}, _bundled)
        self._added: set[str] = set()
        file = self._add(_ROOT)
        self._package, self._messages = file.package, file.message_type
        self.field_names = [field.name for each in self._messages[:1] for field in each.field]

    def decode(self, body: bytes, indexes: bytes | None) -> tuple[str | None, bytes]:
        stream = io.BytesIO(body if indexes is None else indexes or b"\0")
        count = _read_index(stream)
        path = [_read_index(stream) for _ in range(count)] or [0]
        name, messages = self._package, self._messages
        for index in path:
            if index >= len(messages):
                raise ValueError(f"the schema has no message at the indexes {path[:10]}")
            name, messages = f"{name}.{messages[index].name}", messages[index].nested_type
        name = name.lstrip(".")
        message = self._new(name)
        message.ParseFromString(stream.read() if indexes is None else body)
        return name, dump(_plain(message))

    def encode(self, value: Any, names: Collection[str]) -> bytes:
        full_names = [f"{self._package}.{each.name}".lstrip(".") for each in self._messages]
        position = matching(full_names, names) or 0
        message = self._new(full_names[position])
        json_format.Parse(
            dump(_with_decimals(value, message.DESCRIPTOR)), message, descriptor_pool=self._pool
        )
        stream = io.BytesIO()
        for number in (1, position) if position else (0,):
            fastavro.schemaless_writer(stream, "int", number)
        return stream.getvalue() + bytes(message.SerializeToString())

    def _new(self, name: str) -> Any:
        return message_factory.GetMessageClass(self._pool.FindMessageTypeByName(name))()

    def _add(self, name: str) -> FileDescriptorProto:
        self._added.add(name)
        file = FileDescriptorProto.FromString(self._files.get(name) or _bundled(name))
        file.name = name
        for dependency in file.dependency:
            if dependency not in self._added:
                self._add(dependency)
        self._pool.Add(file)
        return file


def _bundled(name: str) -> bytes:
    for folder, package in _BUNDLED.items():
        if name.startswith(folder):
            module = name.removeprefix(folder).removesuffix(".proto").replace("/", ".")
            found = importlib.import_module(f"{package}{module}_pb2")
            return bytes(found.DESCRIPTOR.serialized_pb)
    raise ValueError(f'it imports "{name}", which is not among its references')


def _with_decimals(value: Any, descriptor: Any) -> Any:
    """Parsed JSON, with each decimal that is to be one of Confluent's as that message."""
    if descriptor is None:
        return value
    if isinstance(value, list):
        return [_with_decimals(item, descriptor) for item in value]
    if descriptor.full_name == _DECIMAL and isinstance(value, DecimalText):
        sign, digits, exponent = Decimal(value).as_tuple()
        unscaled = int(Decimal((sign, digits, 0)))
        size = max(unscaled, ~unscaled).bit_length() // 8 + 1
        return {"value": unscaled.to_bytes(size, signed=True), "scale": -int(exponent)}
    if not isinstance(value, dict):
        return value
    types = {field.json_name: field.message_type for field in descriptor.fields}
    types |= {field.name: field.message_type for field in descriptor.fields}
    is_map = descriptor.GetOptions().map_entry
    return {
        name: _with_decimals(item, types.get("value" if is_map else name))
        for name, item in value.items()
    }


def _read_index(stream: io.BytesIO) -> int:
    try:
        # A zigzag varint, which is also how Avro writes an integer.
        index: Any = fastavro.schemaless_reader(stream, "int", None)
    except (EOFError, IndexError, TypeError):
        raise ValueError("it ends inside its message indexes") from None
    if index < 0:
        raise ValueError("its message indexes are damaged")
    return int(index)


def _plain(message: Any) -> Any:
    """Unlike Protobuf's own JSON, this keeps 64-bit integers as numbers, and zero values."""
    descriptor = message.DESCRIPTOR
    if descriptor.file.name == "google/protobuf/wrappers.proto":
        return message.value
    if descriptor.full_name == "google.protobuf.Duration":
        return message.ToTimedelta()
    if descriptor.file.package == "google.protobuf":
        return json_format.MessageToDict(message, descriptor_pool=descriptor.file.pool)
    if descriptor.full_name == _DECIMAL:
        return Decimal(f"{int.from_bytes(message.value, signed=True)}E{-message.scale}")
    return {
        field.name: _field(field, getattr(message, field.name))
        for field in descriptor.fields
        if not field.has_presence or message.HasField(field.name)
    }


def _field(field: Any, value: Any) -> Any:
    if field.message_type and field.message_type.GetOptions().map_entry:
        item = field.message_type.fields_by_name["value"]
        return {str(key): _item(item, each) for key, each in value.items()}
    return [_item(field, each) for each in value] if field.is_repeated else _item(field, value)


def _item(field: Any, value: Any) -> Any:
    if field.enum_type and value in field.enum_type.values_by_number:
        return field.enum_type.values_by_number[value].name
    return _plain(value) if field.message_type else value
