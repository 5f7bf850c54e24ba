"""The tables. A consumer's rows name its group, so namespaces can share a database.

Start with `dead_letters.py`. `eventbus.store` writes those and the rows of `ownership.py`.
"""

from eventbus.models.actions import AffectedEvent, OperatorAction, Rebuild
from eventbus.models.console import Console, Control, LastReading, Presence, Sample
from eventbus.models.cutover import Cutover
from eventbus.models.dead_letters import DeadLetter, InboxEntry
from eventbus.models.journal import JournalGap, JournalRow
from eventbus.models.log import (
    Log,
    LogCommit,
    LogMember,
    LogPartition,
    LogReceipt,
    LogRecord,
    LogTopic,
)
from eventbus.models.outbox import MalformedSchedule, OutboxRow, RelayLease
from eventbus.models.ownership import CommitRecord, Handover, KnownHandler, Ownership, Suspect
from eventbus.models.rates import SharedRate
from eventbus.models.sagas import KeptEvent, SagaHistoryEntry

__all__ = [
    "AffectedEvent",
    "CommitRecord",
    "Console",
    "Control",
    "Cutover",
    "DeadLetter",
    "Handover",
    "InboxEntry",
    "JournalGap",
    "JournalRow",
    "KeptEvent",
    "KnownHandler",
    "LastReading",
    "Log",
    "LogCommit",
    "LogMember",
    "LogPartition",
    "LogReceipt",
    "LogRecord",
    "LogTopic",
    "MalformedSchedule",
    "OperatorAction",
    "OutboxRow",
    "Ownership",
    "Presence",
    "Rebuild",
    "RelayLease",
    "SagaHistoryEntry",
    "Sample",
    "SharedRate",
    "Suspect",
]
