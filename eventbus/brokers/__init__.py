"""Brokers. Start with base.py, the interface, and then memory.py, its shortest adapter.

selection.py picks a connection's adapter: kafka/, database/, jetstream/, embedded/, memory.py, or
the user's own `BACKEND`. `__all__` is what such a backend needs, and is public:
see docs/extend/brokers.md.
"""

from eventbus.brokers.base import (
    Admin,
    Assignment,
    Broker,
    BrokerError,
    BrokerUnavailable,
    Capabilities,
    Consumer,
    FencingBroker,
    FetchResult,
    GroupPosition,
    Membership,
    MetadataTooLarge,
    OffsetRange,
    OutgoingRecord,
    PartialAnswer,
    Producer,
    RebalanceListener,
    SavedCommit,
    TopicSpec,
    partition_for,
)
from eventbus.brokers.selection import broker_for as broker_for
from eventbus.clock import uptime
from eventbus.conf import Connection
from eventbus.core.records import Checkpoint, Partition, Record

__all__ = [
    "Admin",
    "Assignment",
    "Broker",
    "BrokerError",
    "BrokerUnavailable",
    "Capabilities",
    "Checkpoint",
    "Connection",
    "Consumer",
    "FencingBroker",
    "FetchResult",
    "GroupPosition",
    "Membership",
    "MetadataTooLarge",
    "OffsetRange",
    "OutgoingRecord",
    "PartialAnswer",
    "Partition",
    "Producer",
    "RebalanceListener",
    "Record",
    "SavedCommit",
    "TopicSpec",
    "partition_for",
    "uptime",
]
