"""Our own record of each group's commits. Kafka forgets those of a group that has been idle."""

from collections.abc import Mapping, Sequence
from uuid import UUID

from eventbus.brokers.base import SavedCommit
from eventbus.core.records import Partition
from eventbus.database.inserts import upsert
from eventbus.database.waits import short_read, short_transaction
from eventbus.models import CommitRecord, Ownership
from eventbus.store import identity


def save(group: str, commits: Mapping[Partition, SavedCommit], using: str) -> None:
    rows = [
        CommitRecord(id=_id(group, partition, using), offset=commit.offset, log_id=commit.log_id)
        for partition, commit in commits.items()
    ]
    with short_transaction(using):
        upsert(CommitRecord, rows, using)


def move(group: str, offsets: Mapping[Partition, int], using: str) -> None:
    """Follows a seek that no consumer took part in."""
    for partition, offset in offsets.items():
        row = CommitRecord.objects.using(using).filter(id=_id(group, partition, using))
        row.update(offset=offset)


def load(group: str, partitions: Sequence[Partition], using: str) -> dict[Partition, SavedCommit]:
    by_id = {_id(group, partition, using): partition for partition in partitions}
    with short_read(using):
        # Version 0.1 left only a claim, which shows that the group has been here.
        claimed = Ownership.objects.using(using).filter(id__in=by_id)
        found = {by_id[row.id]: SavedCommit(row.level, "") for row in claimed}
        for row in CommitRecord.objects.using(using).filter(id__in=by_id):
            found[by_id[row.id]] = SavedCommit(row.offset, row.log_id)
    return found


def _id(group: str, partition: Partition, using: str) -> UUID:
    return identity.storable(identity.partition_id(group, partition), using)
