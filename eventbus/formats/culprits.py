"""Finds the field that keeps an event from being written, or from being read back."""

import contextlib
import dataclasses
import math
import re
import types
import typing
from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple

import msgspec

from eventbus.formats.coercion import coerce
from eventbus.formats.jsontext import ANY, dump, quoted
from eventbus.formats.payloads import encode_event

# It names types as JSON has them, which are not the ones that the publisher wrote.
_MISMATCH = re.compile(r"Expected `[^`]*`, got `[^`]*`")
_BYTES = (bytes, bytearray, memoryview)
_MODULE = re.compile(r"(\w+\.|<locals>\.)+(?=\w)")


class _Part(NamedTuple):
    path: str
    value: Any
    annotation: Any


def describe_culprit(event: msgspec.Struct) -> str | None:
    """As in "lines[0].count is Decimal, where int is wanted". None if each field alone is sound."""
    part, problem = _Part("", event, type(event)), None
    # A class whose annotations cannot be resolved cannot be looked into.
    with contextlib.suppress(NameError, TypeError):
        while found := _first_at_fault(part):
            part, problem = found
    return None if problem is None else _describe(part, problem)


def describe_garbled(event: msgspec.Struct, read_back: object) -> str | None:
    """The field, if any, that has bytes for text or text for bytes, which decode to nonsense."""
    # A value of Any may refuse to be compared, and annotations may not resolve.
    with contextlib.suppress(Exception):
        if read_back == event or not (_holds_bytes(event) or _holds_bytes(read_back)):
            return None
        parts = [_Part("", event, type(event))]
        for part in parts:
            options = _options(part.annotation)
            takes_text, takes_bytes = str in options, any(each in options for each in _BYTES)
            is_text, is_bytes = isinstance(part.value, str), isinstance(part.value, _BYTES)
            if (is_bytes and takes_text) or (is_text and takes_bytes):
                return _describe(part, "JSON has bytes as base64")
            parts += _parts(part)
    return None


def _holds_bytes(value: object) -> bool:
    kept = msgspec.to_builtins(value, builtin_types=_BYTES, enc_hook=str)
    return bool(kept != msgspec.to_builtins(value, enc_hook=str))


def _describe(part: _Part, problem: str) -> str:
    text = f"{part.path.removeprefix('.')} is {_name(type(part.value))}"
    if part.annotation is not Any:
        text += f", where {_name(part.annotation)} is wanted"
    if isinstance(part.value, float) and not math.isfinite(part.value):
        return f"{text} (JSON has no {part.value})"
    return text if _MISMATCH.match(problem) else f"{text} ({problem.rstrip('.')})"


def _first_at_fault(whole: _Part) -> tuple[_Part, str] | None:
    for part in _parts(whole):
        try:
            data = ANY.decode(encode_event(part.value))
            kind = msgspec.inspect.type_info(part.annotation)
            msgspec.json.decode(dump(coerce(data, kind)), type=part.annotation)
        except Exception as error:
            return part, str(error)
    return None


def _parts(whole: _Part) -> Iterator[_Part]:
    """What the value holds, each with its annotation. Nothing if the value has the wrong shape."""
    value = whole.value
    for option in _options(whole.annotation):
        origin, arguments = typing.get_origin(option) or option, typing.get_args(option)
        if option is Any:
            origin = type(value)
        if not isinstance(origin, type):
            continue
        if _has_fields(origin):
            # A dictionary may be any of a union's classes, so it is judged whole.
            if isinstance(value, dict) and typing.is_typeddict(origin):
                return _fields(whole, origin, value)
            if type(value) is not dict and origin in type(value).__mro__:
                names = typing.get_type_hints(origin)
                return _fields(whole, origin, {n: getattr(value, n, msgspec.UNSET) for n in names})
        elif isinstance(value, Mapping) and issubclass(origin, Mapping):
            return _entries(whole, arguments[-1] if arguments else Any)
        elif isinstance(value, list | tuple | Set) and _is_collection(origin):
            is_fixed = origin is tuple and arguments and ... not in arguments
            kinds = arguments if is_fixed else (arguments or (Any,))[:1] * len(value)
            items = enumerate(zip(value, kinds, strict=False))
            return (_Part(f"{whole.path}[{n}]", item, kind) for n, (item, kind) in items)
    return iter(())


def _fields(whole: _Part, cls: Any, values: Mapping[str, Any]) -> Iterator[_Part]:
    for name, annotation in typing.get_type_hints(cls, include_extras=True).items():
        value = values.get(name, msgspec.UNSET)
        if typing.get_origin(annotation) is typing.ClassVar or value is msgspec.UNSET:
            continue
        # A null is read as the field's default.
        if value is not None or name in _required(cls):
            yield _Part(f"{whole.path}.{name}", value, _without_qualifier(annotation))


def _entries(whole: _Part, value_kind: Any) -> Iterator[_Part]:
    for key, item in whole.value.items():
        yield _Part(f"{whole.path}[{quoted(key)}]", item, value_kind)


def _required(cls: Any) -> set[str]:
    kind: Any = msgspec.inspect.type_info(cls)
    return {field.name for field in kind.fields if field.required}


def _has_fields(cls: type) -> bool:
    return (
        issubclass(cls, msgspec.Struct) or dataclasses.is_dataclass(cls) or typing.is_typeddict(cls)
    )


def _is_collection(cls: type) -> bool:
    return any(issubclass(each, cls) for each in (list, tuple, set, frozenset))


def _without_qualifier(annotation: Any) -> Any:
    if typing.get_origin(annotation) in (typing.Required, typing.NotRequired, typing.Final):
        return typing.get_args(annotation)[0]
    return annotation


def _options(annotation: Any) -> list[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return _options(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [option for member in arguments for option in _options(member)]
    return [annotation]


def _name(annotation: Any) -> str:
    options = _options(annotation)
    if len(options) > 1:
        return " | ".join(map(_name, options))
    if options[0] is types.NoneType:
        return "None"
    if isinstance(options[0], type):
        return options[0].__name__
    if typing.get_origin(options[0]) is typing.Literal:
        return repr(options[0]).removeprefix("typing.")
    return _MODULE.sub("", repr(options[0]))
