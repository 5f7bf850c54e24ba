"""The one request of Kafka's protocol that the server looks into: ConsumerGroupHeartbeat."""

import io
import struct
from dataclasses import dataclass

_API_KEY = 68
_KNOWN_VERSIONS = (0, 1)
_LEAVING_EPOCH = -1
# API key, version, correlation id, and the length of the client id.
_HEADER = struct.Struct(">hhih")
_NULL = _NO_TAGS = b"\0"


@dataclass(frozen=True)
class Heartbeat:
    version: int
    member: bytes
    """The group id and member id, as they were encoded."""
    leaving: bool
    topics: list[bytes]
    """Empty unless the member is joining, or changing its subscription."""

    def farewell(self) -> bytes:
        """The request with which this member would leave its group."""
        unchanged_timeout = -1
        # Subscription, (from version 1) pattern, assignor and owned partitions.
        optional_fields = 3 + self.version
        return b"".join(
            [
                _HEADER.pack(_API_KEY, self.version, 0, 0) + _NO_TAGS,
                self.member,
                struct.pack(">icci", _LEAVING_EPOCH, _NULL, _NULL, unchanged_timeout),
                _NULL * optional_fields + _NO_TAGS,
            ]
        )


def read_heartbeat(request: bytes) -> Heartbeat | None:
    """None for every other request, and for one that cannot be read."""
    try:
        key, version, _, client_id_size = _HEADER.unpack_from(request)
        if key != _API_KEY or version not in _KNOWN_VERSIONS:
            return None
        body = io.BytesIO(request[_HEADER.size + max(client_id_size, 0) :])
        if body.read(1) != _NO_TAGS:
            return None
        _string(body), _string(body)
        member = body.getvalue()[1 : body.tell()]
        (epoch,) = struct.unpack(">i", body.read(4))
        _string(body), _string(body), body.read(4)  # Instance id, rack, rebalance timeout.
        topics = [_string(body) for _ in range(_length(body))]
    except (struct.error, ValueError):
        return None
    return Heartbeat(version, member, epoch < 0, topics)


def _string(body: io.BytesIO) -> bytes:
    return body.read(_length(body))


def _length(body: io.BytesIO) -> int:
    """A compact length is a varint of one more than the length, with 0 for null."""
    value = 0
    for shift in range(0, 35, 7):
        (byte,) = body.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return max(value - 1, 0)
    raise ValueError("A varint is too long.")
