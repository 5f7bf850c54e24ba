"""Avro, JSON Schema and Protobuf, through Confluent's Schema Registry."""

from eventbus.formats.registry.framing import RegistryFormat

__all__ = ["RegistryFormat"]
