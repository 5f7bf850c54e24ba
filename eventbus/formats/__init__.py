"""Wire formats, and what it takes to write another: see docs/formats.md."""

from eventbus.core.records import Headers, Record
from eventbus.formats.choice import format_for as format_for
from eventbus.ports.format import TOMBSTONE, DecodeError, Draft, Format, FormatUnavailable, Message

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
