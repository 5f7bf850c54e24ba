"""`publish`, the outbox table that it writes to, and the relay that sends the rows to the broker.

Start at `api` for the publisher's side, and at `relay` for the sender's. Here a lane is one
aggregate's rows, which are sent in order. Rows behind one that has failed are held.

The exceptions are in this file because `import eventbus` needs them before models are loaded.
"""


class EventTooLarge(ValueError):
    """The topic would refuse the record. Nothing was published."""

    def __init__(self, message: str, size: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.size = size
        self.limit = limit


class InvalidEvent(TypeError, ValueError):
    """The event's own class could not read it back. Nothing was published."""


class PublishFailed(Exception):
    """The broker did not confirm the events `event_ids`, published with `outbox=False`."""

    def __init__(self, message: str, event_ids: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.event_ids = event_ids
