"""JSON as other systems write it: parsed exactly, or refused with the cause."""

import codecs
import json
import re
from typing import Any, TypeVar

import msgspec

from eventbus.formats.base import DecodeError

T = TypeVar("T")

PARSE_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)

_VALUES_WALKED = 32
_FIELD_NAME = re.compile(rb'"(\w+)"\s*:')


class Number(float):
    """A float that remembers its digits, so that a decimal survives being parsed and rewritten."""

    __slots__ = ("digits",)
    digits: str

    def __new__(cls, digits: str) -> "Number":
        number = super().__new__(cls, digits)
        number.digits = digits
        return number


class NonFinite:
    """NaN or an infinity. JSON has no such number, so Java writes its name."""

    def __init__(self, name: str) -> None:
        self.name = name


class HasNonFinite(TypeError):
    """`dump` has met a `NonFinite`."""


def non_finite(value: Any) -> Any:
    """`value` as a `NonFinite`, if it is the name of one."""
    return NonFinite(value) if value in ("NaN", "Infinity", "-Infinity") else value


def _digits(value: Any) -> msgspec.Raw:
    if isinstance(value, Number):
        return msgspec.Raw(value.digits)
    if isinstance(value, str):
        return msgspec.Raw(dump(str(value)))
    if isinstance(value, NonFinite):
        raise HasNonFinite(f"{value.name} cannot be written as JSON")
    raise TypeError(f"{type(value).__name__} cannot be written as JSON")


ANY = msgspec.json.Decoder(float_hook=Number)
FIELDS = msgspec.json.Decoder(dict[str, msgspec.Raw])
dump = msgspec.json.Encoder(enc_hook=_digits).encode


def dump_non_finite(value: Any, *, by_name: bool) -> bytes:
    """Like `dump`, with each `NonFinite` as its name, or else as zero."""

    def stand_in(item: Any) -> Any:
        if isinstance(item, NonFinite):
            return item.name if by_name else 0.0
        return _digits(item)

    return msgspec.json.encode(value, enc_hook=stand_in)


def without_bom(text: bytes) -> bytes:
    return text.removeprefix(codecs.BOM_UTF8)


def parse(text: bytes | msgspec.Raw, decoder: msgspec.json.Decoder[T], what: str) -> T:
    """`what` opens the error's sentence, as in "The value"."""
    text = without_bom(bytes(text))
    try:
        return decoder.decode(text)
    except PARSE_ERRORS as error:
        raise DecodeError(f"{what} {_cause(text, error)}.") from None


def data_of(text: bytes | msgspec.Raw | None) -> bytes | None:
    """JSON as a message holds it: None if there is nothing in it."""
    data = without_bom(bytes(text or b"")).lstrip()
    return None if data.rstrip() in (b"", b"null") else data


def embedded(text: bytes | msgspec.Raw | None, what: str) -> bytes | None:
    """Like `data_of`, where a producer may have put the JSON inside a JSON string."""
    data = data_of(text)
    if data and data.startswith(b'"'):
        return data_of(parse(data, ANY, what).encode())
    return data


def name_in(text: msgspec.Raw | None, what: str) -> str | None:
    """A field that names or identifies something, which may be a string or an integer."""
    value = None if text is None else parse(text, ANY, what)
    if value is not None and type(value) not in (str, int):
        raise DecodeError(f"{what} is {quoted(value)}, where a string belongs.")
    return None if value is None else str(value).strip() or None


def key_of(value: Any) -> str | None:
    """A parsed key as an aggregate id: its one column's value, or JSON if it has several."""
    if isinstance(value, dict) and len(value) == 1:
        (value,) = value.values()
    return value if value is None or isinstance(value, str) else dump(value).decode()


def quoted(value: Any) -> str:
    """A piece of a record, short enough for an error."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "an array"
    text = repr(value[:81] if isinstance(value, str | bytes) else value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def _cause(text: bytes, error: Exception) -> str:
    if isinstance(error, RecursionError):
        return "is nested too deeply"
    if isinstance(error, msgspec.ValidationError):
        return f"has the wrong shape: {error}"
    if (encoding := json.detect_encoding(text)) != "utf-8" and _is_json_in(encoding, text):
        return f"is in {encoding.upper()}, not UTF-8. Have its producer write UTF-8"
    try:
        text.decode()
    except UnicodeDecodeError as bad:
        # A walk for the whole path costs a step in Python for each value.
        is_small = sum(map(text.count, (b",", b"[", b"{"))) <= _VALUES_WALKED
        place = _place_of_bad_byte(text) if is_small else _field_before(text, bad.start)
        return f"is not UTF-8{place}. Have its producer write UTF-8"
    return f"is not valid JSON{_surroundings(text, error)}: {error}"


def _surroundings(text: bytes, error: Exception) -> str:
    if not (position := re.search(r"\(byte (\d+)\)", str(error))):
        return ""
    at = int(position[1])
    return f" at {quoted(text[at : at + 8].decode(errors='replace'))}{_field_before(text, at)}"


def _field_before(text: bytes, at: int) -> str:
    fields = _FIELD_NAME.findall(text[max(0, at - 200) : at])
    return f", after the field {quoted(fields[-1].decode())}" if fields else ""


def _is_json_in(encoding: str, text: bytes) -> bool:
    return text[:256].decode(encoding, errors="replace").lstrip()[:1] in ("{", "[", '"')


def _place_of_bad_byte(text: bytes) -> str:
    try:
        unvisited = [("$", json.loads(text.decode(errors="surrogateescape")))]
    except (ValueError, RecursionError):
        return ""
    while unvisited:
        path, value = unvisited.pop()
        if isinstance(value, dict):
            unvisited += [(f"{path}.{name}"[:200], item) for name, item in value.items()]
        elif isinstance(value, list):
            unvisited += [(f"{path}[...]"[:200], item) for item in value]
        elif isinstance(value, str) and value != value.encode(errors="replace").decode():
            return f" at `{path.encode(errors='replace').decode()}`"
    return ""
