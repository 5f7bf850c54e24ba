"""Keeps a record that cannot be read in the lane of its aggregate."""

from collections.abc import Callable, Sequence

from eventbus.core.records import Headers, Record
from eventbus.formats.base import UNTYPED, DecodeError, Draft, Format, Message
from eventbus.formats.context import key_text


def unreadable(aggregate_id: str | None, error: DecodeError) -> Message:
    """An event of which only the aggregate is known. It becomes a dead letter in that lane."""
    return Message(UNTYPED, aggregate_id, None, unreadable=str(error))


class EncodedKeys:
    """A format whose keys are not always the aggregate id as it stands.

    A refused record holds the lane of its bare key, which that aggregate's later events would pass.
    """

    def __init__(self, inner: Format, aggregate_id: Callable[[Record], str | None]) -> None:
        self._inner = inner
        self._aggregate_id = aggregate_id

    def read(self, record: Record) -> Sequence[Message]:
        try:
            return self._inner.read(record)
        except DecodeError as error:
            aggregate_id = self._aggregate_id(record)
            if aggregate_id == key_text(record.key):
                raise
            return (unreadable(aggregate_id, error),)

    def write(self, draft: Draft) -> tuple[bytes | None, Headers]:
        return self._inner.write(draft)
