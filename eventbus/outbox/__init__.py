"""What `publish` and `schedule` raise."""


class EventTooLarge(ValueError):
    """The topic would refuse the record. Nothing was published."""

    def __init__(self, message: str, size: int = 0, limit: int = 0) -> None:
        super().__init__(message)
        self.size = size
        self.limit = limit


class PublishFailed(Exception):
    """The broker did not confirm the events `event_ids`, published with `outbox=False`."""

    def __init__(self, message: str, event_ids: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.event_ids = event_ids
