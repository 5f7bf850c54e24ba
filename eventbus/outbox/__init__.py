"""`publish`, the outbox table that it writes to, and the relay that sends the rows to the broker.

Start at `api` for the publisher's side, and at `relay` for the sender's. Here a lane is one
aggregate's rows, which are sent in order. Rows behind one that has failed are held.

The exceptions are in this file because `import eventbus` needs them before models are loaded.
"""


class EventTooLarge(ValueError):
    """The topic would refuse the record. Nothing was published.

    The limit is the lower of the topic's declared `max.message.bytes` and `message.max.bytes` in
    `OPTIONS`, or 1,000,000 bytes if neither is set.

    Attributes:
        size (int): The record's bytes, before any compression.
        limit (int): The most that the topic takes.
    """

    def __init__(self, message: str, size: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.size = size
        self.limit = limit


class InvalidEvent(TypeError, ValueError):
    """The event's own class could not read it back. Nothing was published.

    It is both a `TypeError` and a `ValueError`.
    """


class PublishFailed(Exception):
    """The broker did not confirm events that were published with `outbox=False`.

    Attributes:
        event_ids (tuple[str, ...]): The ids of those events. They may still arrive.
    """

    def __init__(self, message: str, event_ids: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.event_ids = event_ids
