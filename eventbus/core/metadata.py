"""Finished offsets above the commit level, as text for a commit's metadata.

Version 1 is `eb1:<level>:<anchor>:<runs>`. The anchor is the fingerprint of the record at the
level, in hex, or empty if that record is not known. The runs are the lengths of alternately
unfinished and finished stretches from the level: a MessagePack array, in zlib, in base64.
"""

import base64
import zlib
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Annotated, NamedTuple

import msgspec

_VERSION = "eb1"
_MAX_INFLATED = 1 << 20
_LENGTHS = msgspec.msgpack.Decoder(list[Annotated[int, msgspec.Meta(ge=0)]])


class FinishedOffsets(NamedTuple):
    ranges: Sequence[range] = ()
    anchor: int | None = None


def encode(level: int, finished: FinishedOffsets, limit: int) -> str:
    """At most `limit` characters. What does not fit is left off the top, and will be redone."""
    anchor = "" if finished.anchor is None else f"{finished.anchor:x}"
    edges = [level, *(edge for run in finished.ranges for edge in (run.start, run.stop))]
    lengths = [high - low for low, high in pairwise(edges)]
    while lengths and limit:
        runs = base64.b64encode(zlib.compress(msgspec.msgpack.encode(lengths))).decode()
        text = f"{_VERSION}:{level}:{anchor}:{runs}"
        if len(text) <= limit:
            return text
        del lengths[int(len(lengths) / 2 * limit / len(text) * 0.95) * 2 :]
    return ""


def decode(level: int, text: str) -> FinishedOffsets:
    """Nothing, unless `text` is ours and was written for this very level."""
    try:
        version, written_for, anchor, runs = text.split(":")
        if version != _VERSION or int(written_for) != level:
            return FinishedOffsets()
        inflater = zlib.decompressobj()
        packed = inflater.decompress(base64.b64decode(runs, validate=True), _MAX_INFLATED)
        if not inflater.eof:
            return FinishedOffsets()
        edges = list(accumulate(_LENGTHS.decode(packed), initial=level))
        ranges = [range(*pair) for pair in zip(edges[1::2], edges[2::2], strict=True)]
        return FinishedOffsets(ranges, int(anchor, 16) if anchor else None)
    except (ValueError, zlib.error, msgspec.DecodeError):
        return FinishedOffsets()
