"""Wire formats, and what it takes to write another: see docs/formats.md."""

from eventbus.core.records import Headers, Record
from eventbus.formats.base import TOMBSTONE, DecodeError, Draft, Format, FormatUnavailable, Message
from eventbus.formats.selection import format_for as format_for

__all__ = [
    "TOMBSTONE",
    "DecodeError",
    "Draft",
    "Format",
    "FormatUnavailable",
    "Headers",
    "Message",
    "Record",
]
