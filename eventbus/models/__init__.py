"""The tables. Each row names its consumer group, so namespaces can share a database."""

from eventbus.models.console import Console, Control, LastReading, Presence, Sample
from eventbus.models.dead_letters import DeadLetter, InboxEntry
from eventbus.models.outbox import MalformedSchedule, OutboxRow, RelayLease
from eventbus.models.ownership import CommitRecord, Handover, KnownHandler, Ownership, Suspect

__all__ = [
    "CommitRecord",
    "Console",
    "Control",
    "DeadLetter",
    "Handover",
    "InboxEntry",
    "KnownHandler",
    "LastReading",
    "MalformedSchedule",
    "OutboxRow",
    "Ownership",
    "Presence",
    "RelayLease",
    "Sample",
    "Suspect",
]
