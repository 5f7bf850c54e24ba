"""Reads the pauses, seeks and repairs that operators have stored as `Control` rows."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from eventbus.core.records import Partition
from eventbus.models import Control
from eventbus.models.console import group_id


@dataclass(frozen=True)
class SubscriberControls:
    """What operators have asked of one subscriber."""

    pauses: dict[Partition | None, Control] = field(default_factory=dict)
    """The key None is a pause of the whole subscriber."""
    seeks: dict[Partition, Control] = field(default_factory=dict)
    repairs: list[Control] = field(default_factory=list)
    """Reruns, rebuilds and restores, oldest first."""

    def pause_of(self, partition: Partition | None) -> Control | None:
        return self.pauses.get(None) or self.pauses.get(partition)


def target_name(subscriber: str, partition: Partition | None) -> str:
    return f"{partition} of {subscriber}" if partition else subscriber


def load(groups: Iterable[str], database: str) -> dict[str, SubscriberControls]:
    """Returns each group's controls. Of two seeks of one partition, the later wins."""
    found = {group: SubscriberControls() for group in groups}
    by_id = {group_id(group): controls for group, controls in found.items()}
    for row in Control.objects.using(database).filter(group_id__in=by_id).order_by("pk"):
        partition = None if row.partition is None else Partition(row.topic, row.partition)
        if row.kind == Control.Kind.PAUSE:
            by_id[row.group_id].pauses[partition] = row
        elif row.kind == Control.Kind.SEEK and partition is not None:
            by_id[row.group_id].seeks[partition] = row
        elif row.kind in (Control.Kind.RERUN, Control.Kind.REBUILD, Control.Kind.RESTORE):
            by_id[row.group_id].repairs.append(row)
    return found


def delete_seek(seek: Control, database: str) -> None:
    """Deletes the seek, and any earlier one of its partition."""
    Control.objects.using(database).filter(
        group_id=seek.group_id,
        kind=Control.Kind.SEEK,
        topic=seek.topic,
        partition=seek.partition,
        pk__lte=seek.pk,
    ).delete()
