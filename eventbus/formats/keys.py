"""Keys that are not the aggregate id's own text, such as Java's Long and Integer."""

import re
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from eventbus.core.records import Headers, Record, key_text
from eventbus.formats.base import DecodeError, Draft, Format, Message
from eventbus.formats.limits import unreadable

NUMBER_SIZES = {"long": 8, "integer": 4}
"""The bytes that Kafka's LongSerializer and IntegerSerializer write, by `KEY_TYPE`."""
STARTS_OF_TEXT = frozenset(range(ord("!"), 0xEF)) - frozenset(b'"{')
"""A key that begins otherwise may be a small number, or JSON after space or a byte-order mark."""

# Written beside a text key that would otherwise be taken for something else.
_IS_TEXT = ("event-key-type", b"string")
_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_CONTROL = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")


class KeyReader:
    """A record's key as an aggregate id. `read_other` may know more kinds than numbers."""

    def __init__(
        self, key_type: str | None, read_other: Callable[[Record], str | None] | None = None
    ) -> None:
        self._key_type = key_type
        self._read_other = read_other

    def __call__(self, record: Record) -> str | None:
        if not (key := record.key):
            return key_text(key)
        if self._key_type is not None:
            is_number = len(key) == NUMBER_SIZES.get(self._key_type)
            return _number(key) if is_number else key_text(key)
        found = _number(key) if _looks_like_number(key) else None
        if found is None and self._read_other is not None:
            found = self._read_other(record)
        return key_text(key) if found is None or _IS_TEXT in record.headers else found

    def headers_for(self, aggregate_id: str | None) -> Headers:
        """What a record needs for its text key to be read back as it is."""
        if aggregate_id is None or self._key_type is not None:
            return ()
        key = aggregate_id.encode()
        if not key or key[0] in STARTS_OF_TEXT or self(Record("", 0, 0, key, None)) == aggregate_id:
            return ()
        return (_IS_TEXT,)


class KeyedFormat:
    """Gives the key's reading to each event whose format took the key for text.

    The event's lane keeps the name of that text. Dead letters and the leases of running handlers
    are stored under a lane's name, so every release and every `KEY_TYPE` must give the same one.
    """

    def __init__(self, inner: Format, read_key: KeyReader) -> None:
        self._inner = inner
        self._read_key = read_key

    def read(self, record: Record) -> Sequence[Message]:
        key = record.key
        if not key or (key[0] in STARTS_OF_TEXT and len(key) not in (4, 8)):
            return self._inner.read(record)
        text, aggregate_id = key_text(key), self._read_key(record)
        if aggregate_id == text:
            return self._inner.read(record)
        try:
            messages = self._inner.read(record)
        except DecodeError as error:
            messages = (unreadable(text, error),)
        return [
            replace(each, aggregate_id=aggregate_id, lane=text)
            if each.aggregate_id == text
            else each
            for each in messages
        ]

    def write(self, draft: Draft) -> tuple[bytes | None, Headers]:
        value, headers = self._inner.write(draft)
        more = self._read_key.headers_for(draft.aggregate_id)
        return value, [*headers, *more] if more else headers


def likely_id(key: bytes | None) -> str | None:
    """A key for people to read, where its aggregate's settings are not at hand."""
    return _number(key) if key and _looks_like_number(key) else key_text(key)


def whole_number(text: str) -> int | None:
    """None unless the number is written as `text` again: "007" is another id than "7"."""
    return int(text) if _WHOLE_NUMBER.fullmatch(text) else None


def number_key(aggregate_id: str, key_type: str) -> bytes:
    """The bytes that Java writes, which therefore reach the same partition."""
    size = NUMBER_SIZES[key_type]
    number, bound = whole_number(aggregate_id), 2 ** (8 * size - 1)
    if number is None or not -bound <= number < bound:
        raise ValueError(f"it is not a plain whole number from {-bound:,} to {bound - 1:,}")
    return number.to_bytes(size, signed=True)


def _number(key: bytes) -> str:
    return str(int.from_bytes(key, signed=True))


def _looks_like_number(key: bytes) -> bool:
    """Whether it has a number's size, and is text neither in UTF-8 nor in Latin-1."""
    if len(key) not in (4, 8):
        return False
    try:
        key.decode()
    except UnicodeDecodeError:
        # A small negative number begins with 0xff, which is also a rare letter.
        return key[0] == 0xFF or not key.decode("latin-1").isprintable()
    return key[0] < 0x20 and bool(_CONTROL.search(key))
