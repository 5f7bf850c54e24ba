"""The lock file: JSON with one field to a line, which is the same for the same code."""

import json
import os
from pathlib import Path
from typing import Any

import msgspec
from django.conf import settings

from eventbus.declare.errors import ConfigurationError
from eventbus.formats.jsontext import without_bom
from eventbus.operations.contracts.probes import matching_names, probe_for
from eventbus.operations.contracts.schema import ClassSchema, FieldSchema, LockPart, Shape, shown
from eventbus.text import one_line

VERSION = 1
FILE_NAME = "events.lock"
MOST_BYTES = 16 * 1024 * 1024

_RESTORE = "Restore it from version control, or delete it and run `eventbus contracts write`."


class Route(LockPart, frozen=True, kw_only=True):
    """Where and how an event travels on one connection."""

    topic: str
    """Without the `NAMESPACE`, which differs between deployments of the same code."""
    format: str
    key_type: str = "string"
    """It decides the bytes of a published key, and so its partition."""


class EventContract(LockPart, frozen=True, kw_only=True):
    name: str
    aliases: tuple[str, ...] = ()
    aggregate: str
    connections: dict[str, Route]
    key: str | None = None
    """The wire name of the field that holds the aggregate's id."""
    published: bool | None = None
    """Whether this service publishes it. None if `PUBLISHES` does not say."""
    handled_by: tuple[str, ...] = ()
    """The subscribers that read it with this class."""
    upgrade: bool = False
    root: str = msgspec.field(name="class")
    classes: dict[str, ClassSchema]

    def __post_init__(self) -> None:
        if not self.connections:
            raise ValueError('"connections" is empty')
        shapes = [self.shape]
        for cls in self.classes.values():
            shapes += [shape for field in cls.fields for shape in field.walk()]
        for shape in shapes:
            if shape.ref is not None and shape.ref not in self.classes:
                raise ValueError(f'The class {shown(shape.ref)} is not in "classes"')
            try:
                probe_for(shape)
            except (TypeError, ValueError, OverflowError) as error:
                raise ValueError(f"No field can have the type {shape}") from error
        if self.key is not None and self.key not in self.fields:
            raise ValueError(f"The key {shown(self.key)} is not a field")

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, *self.aliases)

    @property
    def topics(self) -> set[str]:
        return {route.topic for route in self.connections.values()}

    @property
    def shape(self) -> Shape:
        return Shape(type="class", ref=self.root)

    @property
    def fields(self) -> dict[str, FieldSchema]:
        return {field.name: field for field in self.classes[self.root].fields}

    def is_keyed_by(self, name: str) -> bool:
        """Whether its key is the field that another class writes under this name."""
        return self.key is not None and bool(matching_names([name], [self.key]))


class Lock(LockPart, frozen=True, kw_only=True):
    version: int
    service: str
    events: tuple[EventContract, ...]

    @property
    def topics(self) -> set[str]:
        return {topic for event in self.events for topic in event.topics}


class _Versioned(msgspec.Struct):
    version: int


def default_path() -> Path:
    """`events.lock` in the current folder, unless only `BASE_DIR` has one."""
    here = Path(FILE_NAME)
    beside_settings = Path(getattr(settings, "BASE_DIR", ".")) / FILE_NAME
    return beside_settings if beside_settings.exists() and not here.exists() else here


def read_lock(path: Path) -> Lock:
    """Raises `ConfigurationError` for anything but a whole and valid lock file."""
    text = without_bom(_bytes_of(path))
    try:
        version = msgspec.json.decode(text, type=_Versioned).version
        if version != VERSION:
            raise _unreadable(
                path,
                f"it is of version {version}, and this release of eventbus reads {VERSION}",
                "Upgrade eventbus to the release that wrote it.",
            )
        return msgspec.json.decode(text, type=Lock)
    except RecursionError:
        raise _unreadable(path, "it is nested too deeply", _RESTORE) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        if b"\n<<<<<<< " in b"\n" + text:
            fix = "Keep either side of it, and run `eventbus contracts write`."
            raise _unreadable(path, "it has a merge conflict", fix) from None
        raise _unreadable(path, f"it is not a lock file: {one_line(error)}", _RESTORE) from None


def write_lock(path: Path, lock: Lock) -> None:
    """Replaces the file in one step, so that a failure leaves the old one whole."""
    target = path.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        try:
            draft.write_bytes(lock_text(lock).encode())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise ConfigurationError(
            "E131",
            f"{path} cannot be written: {error.strerror}.",
            "Name a file in a folder that exists, and that you may write to.",
        ) from None


def is_current(saved: Lock, today: Lock) -> bool:
    # As text, since Python holds 1, 1.0 and True to be equal.
    return lock_text(saved) == lock_text(today)


def lock_text(lock: Lock) -> str:
    return _rendered(msgspec.to_builtins(lock), "") + "\n"


def _bytes_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        fix = "Name a file that `eventbus contracts write` has written."
        raise _unreadable(path, str(error.strerror).lower(), fix) from None
    if len(text) > MOST_BYTES:
        raise _unreadable(path, f"it is larger than {MOST_BYTES // 2**20} MiB", _RESTORE)
    return text


def _unreadable(path: Path, cause: str, fix: str) -> ConfigurationError:
    return ConfigurationError("E131", f"{path} cannot be read: {cause}.", fix)


def _rendered(value: Any, indent: str) -> str:
    """Indented JSON, in which a field, a route and a list of names each take one line."""
    inner = indent + "  "
    if isinstance(value, dict) and isinstance(value.get("type"), str):
        return json.dumps({"name": value["name"], **value}, ensure_ascii=False)
    if isinstance(value, dict) and any(isinstance(v, dict | tuple) for v in value.values()):
        lines = [f"{inner}{_rendered(k, inner)}: {_rendered(v, inner)}" for k, v in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, tuple) and any(isinstance(item, dict) for item in value):
        lines = [inner + _rendered(item, inner) for item in value]
        return "[\n" + ",\n".join(lines) + f"\n{indent}]"
    return json.dumps(value, ensure_ascii=False)
