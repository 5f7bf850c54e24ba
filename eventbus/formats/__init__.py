"""Wire formats. Start with base.py, the interface, and selection.py, which picks an aggregate's.

A format turns a record into messages, and payloads.py turns a message's JSON into an event.
`__all__` is what a format of the user's own needs, and is public: see docs/extend/formats.md.
"""

from eventbus.core.records import Headers, Record
from eventbus.formats.base import TOMBSTONE, DecodeError, Draft, Format, FormatUnavailable, Message
from eventbus.formats.selection import format_for as format_for
from eventbus.formats.selection import key_for as key_for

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
