"""Schemas from the registry. Readers never wait for one: it is fetched in the background."""

import functools
import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from uuid import UUID

from cachetools import LRUCache
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.error import SchemaRegistryError

from eventbus.conf import Connection
from eventbus.declare.errors import ConfigurationError
from eventbus.formats.base import DecodeError, FormatUnavailable
from eventbus.formats.registry.avro import Avro
from eventbus.formats.registry.codec import Codec
from eventbus.formats.registry.json_schema import JsonSchema
from eventbus.formats.registry.protobuf import Protobuf

logger = logging.getLogger("eventbus")

SchemaId = int | UUID

_CODECS: dict[str, Any] = {"AVRO": Avro, "JSON": JsonSchema, "PROTOBUF": Protobuf}
# Only the registry's own word makes a schema missing: a proxy's 404 is an outage.
_NOT_FOUND = (40401, 40402, 40403)
_DEFAULTS = {"timeout": 10, "max.retries": 0, "cache.latest.ttl.sec": 60}
_SCHEMAS_KEPT = 1000
_FIRST_WAIT = 0.05
_OUTAGE_WAIT = 1.0
_REFUSAL_KEPT = 30.0


@dataclass
class _CachedSchema:
    codec: Codec | None = None
    refusal: str | None = None
    outage: str | None = None
    ask_again_at: float = 0.0
    """Infinite while a thread is asking, and once there is a codec."""


class SchemaCache:
    def __init__(self, options: dict[str, Any]) -> None:
        self._options = {**_DEFAULTS, **options}
        self._client = SchemaRegistryClient(self._options)
        self._fresh_for: float = self._options["cache.latest.ttl.sec"]
        self._lock = threading.Lock()
        self._entries: LRUCache[SchemaId, _CachedSchema] = LRUCache(_SCHEMAS_KEPT)
        self._latest: dict[str, tuple[float, int, Codec]] = {}

    def by_id(self, schema_id: SchemaId) -> Codec:
        with self._lock:
            entry = self._entries.get(schema_id) or self._entries.setdefault(
                schema_id, _CachedSchema()
            )
            if entry.codec is not None:
                return entry.codec
            if time.monotonic() >= entry.ask_again_at:
                _start_thread(self._fetch, schema_id, entry)
                entry.ask_again_at, entry.refusal = math.inf, None
            if entry.refusal:
                # The time runs from when a reader first hears of it, however late that is.
                entry.ask_again_at = min(entry.ask_again_at, time.monotonic() + _REFUSAL_KEPT)
                raise DecodeError(entry.refusal)
            if entry.outage:
                raise FormatUnavailable(entry.outage, _OUTAGE_WAIT)
        raise FormatUnavailable(f"Schema {schema_id} is being fetched.", _FIRST_WAIT)

    def latest(self, subject: str, setting: str) -> tuple[int, Codec]:
        """The subject's newest known schema. It waits only if none is known.

        `setting` is the one that names the subject, for an error's text.
        """
        if (known := self._latest.get(subject)) is None:
            return self._keep(subject, self._ask_latest(subject, setting, None), self._fresh_for)
        if time.monotonic() >= known[0]:
            # A time and not a flag, which a fork would leave set for ever.
            self._keep(subject, known[1:], self._fresh_for + _DEFAULTS["timeout"])
            _start_thread(self._refresh, subject, setting, known[1:])
        return known[1:]

    def _refresh(self, subject: str, setting: str, known: tuple[int, Codec]) -> None:
        try:
            self._keep(subject, self._ask_latest(subject, setting, known), self._fresh_for)
        except FormatUnavailable:
            self._keep(subject, known, self._fresh_for)
        except ConfigurationError:
            # The next writer asks for itself, and gets the error.
            self._latest.pop(subject, None)

    def _keep(self, subject: str, found: tuple[int, Codec], seconds: float) -> tuple[int, Codec]:
        self._latest[subject] = (time.monotonic() + seconds, *found)
        return found

    def _ask_latest(
        self, subject: str, setting: str, known: tuple[int, Codec] | None
    ) -> tuple[int, Codec]:
        try:
            version: Any = self._client.get_latest_version(subject, fmt="serialized")
            if known and known[0] == version.schema_id:
                return known
            return version.schema_id, self._codec(version.schema)
        except Exception as error:
            if refusal := _refusal(error):
                raise ConfigurationError(
                    "E034",
                    f'The subject "{subject}" cannot be written with: {refusal}.',
                    f'Register its schema, or name another in the aggregate\'s "{setting}".',
                ) from None
            raise FormatUnavailable(_outage(error)) from None

    def _fetch(self, schema_id: SchemaId, entry: _CachedSchema) -> None:
        try:
            if isinstance(schema_id, UUID):
                schema = self._client.get_schema_by_guid(str(schema_id), fmt="serialized")
            else:
                schema = self._client.get_schema(schema_id, fmt="serialized")
            codec = self._codec(schema)
        except Exception as error:
            self._failed(schema_id, entry, error)
        else:
            if entry.outage:
                logger.info("Schema Registry is back, and has sent schema %s.", schema_id)
            entry.codec = codec

    def _failed(self, schema_id: SchemaId, entry: _CachedSchema, error: Exception) -> None:
        refusal, outage = _refusal(error), _outage(error)
        if not refusal and outage != entry.outage:
            logger.warning("Records of schema %s are waiting. %s", schema_id, outage)
        with self._lock:
            if refusal:
                entry.refusal = f"The record's schema {schema_id} cannot be used: {refusal}."
                entry.outage = None
            else:
                entry.outage = outage
                entry.ask_again_at = time.monotonic() + _OUTAGE_WAIT / 2

    def _codec(self, schema: Any) -> Codec:
        if not schema.schema_str:
            # Or the client would repeat this answer for ever.
            self._client.clear_caches()  # type: ignore[no-untyped-call]
            raise ValueError("its answer holds no schema")
        references: dict[str, str] = {}
        self._collect(schema, references, set())
        try:
            codec: Codec = _CODECS[schema.schema_type or "AVRO"](schema.schema_str, references)
        except (DecodeError, OSError):
            raise
        except Exception as error:
            raise DecodeError(f"{type(error).__name__}: {str(error)[:300]}") from error
        return codec

    def _collect(self, schema: Any, references: dict[str, str], seen: set[str]) -> None:
        """Adds what `schema` refers to, each after what it refers to in turn."""
        for reference in schema.references or ():
            if reference.name not in seen:
                seen.add(reference.name)
                found: Any = self._client.get_version(
                    reference.subject, reference.version, deleted=True, fmt="serialized"
                )
                self._collect(found.schema, references, seen)
                references[reference.name] = found.schema.schema_str


@functools.cache
def schemas_of(connection: Connection) -> SchemaCache:
    path = connection.setting("SCHEMA_REGISTRY")
    if "url" not in connection.schema_registry:
        fix = 'Set it to {"url": "https://registry:8081"}.'
        raise ConfigurationError("E032", f'The format "registry" needs {path}.', fix)
    try:
        return SchemaCache(connection.schema_registry)
    except (ValueError, TypeError, OSError) as error:
        # The client repeats a wrong URL, which may hold a password.
        cause = "its url is not HTTP" if str(error).startswith("Invalid url") else error
        fix = "Give it the options of confluent-kafka's SchemaRegistryClient."
        raise ConfigurationError("E032", f"{path} is wrong: {cause}.", fix) from None


def _start_thread(target: Callable[..., None], *args: object) -> None:
    threading.Thread(target=target, args=args, name="eventbus-schema", daemon=True).start()


def _refusal(error: Exception) -> str | None:
    if isinstance(error, SchemaRegistryError) and error.error_code in _NOT_FOUND:
        return "the registry does not have it, or something it refers to"
    return str(error) if isinstance(error, DecodeError) else None


def _outage(error: Exception) -> str:
    if not isinstance(error, SchemaRegistryError):
        return f"Schema Registry cannot be reached: {type(error).__name__}: {str(error)[:200]}"
    status = error.http_status_code
    hint = ' Check the credentials in "SCHEMA_REGISTRY".' if status in (401, 403) else ""
    return f"Schema Registry answers with HTTP status {status}.{hint}"
