"""Protobuf bodies, to and from JSON."""

import base64
import importlib
import io
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

import fastavro
from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from eventbus.formats.jsontext import dump
from eventbus.formats.registry.codec import matching

# The registry leaves these imports out of a schema's references.
_BUNDLED = {
    "google/": "google.",
    "confluent/": "confluent_kafka.schema_registry.confluent.",
}


class Protobuf:
    """Its texts are the registry's "serialized" form: file descriptors in base64."""

    def __init__(self, text: str, references: Mapping[str, str]) -> None:
        self._pool = descriptor_pool.DescriptorPool()
        self._references = references
        self._added: set[str] = set()
        file = self._add("eventbus-root.proto", base64.b64decode(text))
        self._package, self._messages = file.package, file.message_type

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

    def encode(self, data: bytes, names: Collection[str]) -> bytes:
        full_names = [f"{self._package}.{each.name}".lstrip(".") for each in self._messages]
        position = matching(full_names, names) or 0
        message = self._new(full_names[position])
        json_format.Parse(data, message, descriptor_pool=self._pool)
        stream = io.BytesIO()
        for number in (1, position) if position else (0,):
            fastavro.schemaless_writer(stream, "int", number)
        return stream.getvalue() + bytes(message.SerializeToString())

    def _new(self, name: str) -> Any:
        return message_factory.GetMessageClass(self._pool.FindMessageTypeByName(name))()

    def _add(self, name: str, serialized: bytes) -> FileDescriptorProto:
        self._added.add(name)
        file = FileDescriptorProto.FromString(serialized)
        file.name = name
        for dependency in file.dependency:
            if dependency not in self._added:
                self._add(dependency, self._source_of(dependency))
        self._pool.Add(file)
        return file

    def _source_of(self, name: str) -> bytes:
        if name in self._references:
            return base64.b64decode(self._references[name])
        for folder, package in _BUNDLED.items():
            if name.startswith(folder):
                module = name.removeprefix(folder).removesuffix(".proto").replace("/", ".")
                found = importlib.import_module(f"{package}{module}_pb2")
                return bytes(found.DESCRIPTOR.serialized_pb)
        raise ValueError(f'it imports "{name}", which is not among its references')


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
    if descriptor.full_name == "confluent.type.Decimal":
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
