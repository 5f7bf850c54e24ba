"""A record's headers: read without regard to case or padding, written without conflicts."""

from collections.abc import Mapping
from typing import Any

from eventbus.core.records import Headers, Record
from eventbus.formats.base import JACKSON, DecodeError, Draft, Message
from eventbus.formats.jsontext import dump, quoted

# What CloudEvents has attributes for, under the names that our other formats use.
EVENT_ID = "event-id"
SOURCE = "event-source"
TIME = "event-time"
CORRELATION = "correlation-id"
CAUSATION = "causation-id"

_UTF8 = ("utf-8", "utf8")
_WIDE = ("utf-16", "utf-32", "utf16", "utf32", "ucs")


class HeaderView:
    """A record's headers by lower-case name. The last of a name wins, and is decoded on demand."""

    def __init__(self, record: Record) -> None:
        exact = dict(record.headers)
        # Beside another spelling of itself, a name in lower case is the one that counts.
        self.raw = {name.strip().lower(): value for name, value in exact.items()} | exact

    @property
    def dialect(self) -> str | None:
        """Only Spring's JSON serializer writes this header."""
        return JACKSON if self.raw.get("__typeid__") else None

    def text(self, name: str) -> str | None:
        """None if the header is missing, null or blank."""
        value = self.raw.get(name.lower())
        if not value:
            return None
        try:
            return value.decode().strip() or None
        except UnicodeDecodeError:
            raise self._not_text(name) from None

    def label(self, name: str) -> str | None:
        """Like `text`, for a value that is matched exactly: it drops a BOM and refuses UTF-16."""
        text = self.text(name)
        # A NUL is how UTF-16 looks when it is read as UTF-8.
        if text and "\0" in text:
            raise self._not_text(name)
        return (text and text.removeprefix("\ufeff").strip()) or None

    def _not_text(self, name: str) -> DecodeError:
        return DecodeError(f"The header {name} is not UTF-8: {quoted(self.raw[name.lower()])}.")


def message_of(
    headers: HeaderView, type: str, aggregate_id: str | None, data: bytes | None, id: str | None
) -> Message:
    """A message whose source and time are where `context_of` puts them."""
    source, time = headers.text(SOURCE) or "", headers.text(TIME)
    return Message(type, aggregate_id, data, id, source, time, dialect=headers.dialect)


def as_attributes(values: Mapping[str, Any]) -> dict[str, str] | None:
    """Parsed JSON values, as `Message.attributes`."""
    texts = {
        name: value if isinstance(value, str) else dump(value).decode()
        for name, value in values.items()
        if value is not None
    }
    return texts or None


def media_type(content_type: str | None) -> str:
    return (content_type or "").partition(";")[0].strip().lower()


def is_json(content_type: str | None) -> bool:
    media = media_type(content_type)
    return not media or media.endswith(("/json", "+json"))


def foreign_charset(content_type: str | None) -> str | None:
    """The declared charset, unless it is UTF-8."""
    for parameter in (content_type or "").lower().split(";")[1:]:
        name, _, value = parameter.partition("=")
        if name.strip() == "charset" and (charset := value.strip(" \t\"'")) not in _UTF8:
            return charset or None
    return None


def check_charset(content_type: str | None, text: bytes | None) -> None:
    """Another charset passes only where it means the same as UTF-8."""
    charset = foreign_charset(content_type)
    if charset and text and (charset.startswith(_WIDE) or not text.isascii()):
        raise DecodeError(
            f"The content-type gives the charset {quoted(charset)}. Have the producer write UTF-8."
        )


def context_of(draft: Draft) -> dict[str, str | None]:
    """The draft's source, time and lineage, for a format that has no place of its own for them."""
    return {
        SOURCE: draft.source,
        TIME: draft.time.isoformat(),
        CORRELATION: draft.correlation_id,
        CAUSATION: draft.causation_id,
        "ce_correlationid": None,
        "ce_causationid": None,
    }


def merged(draft: Draft, own: Mapping[str, str | None]) -> dict[str, str]:
    """The format's headers and the user's. A name in `own` is never the user's, even if None."""
    headers = {name: value for name, value in own.items() if value is not None}
    if draft.headers:
        taken = {name.lower() for name in own}
        headers.update(
            item for item in draft.headers.items() if item[0].strip().lower() not in taken
        )
    return headers


def record_headers(draft: Draft, own: Mapping[str, str | None]) -> Headers:
    return [(name, value.encode()) for name, value in merged(draft, own).items()]
