"""Pauses and seeks, as the database holds them."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from eventbus.core.records import Partition
from eventbus.models import Control
from eventbus.models.console import group_id


@dataclass(frozen=True)
class SubscriberControls:
    """What operators have asked of one subscriber."""

    pauses: Mapping[Partition | None, Control] = field(default_factory=dict)
    """Under None, a pause of the whole subscriber."""
    seeks: Mapping[Partition, Control] = field(default_factory=dict)

    def pause_of(self, partition: Partition | None) -> Control | None:
        return self.pauses.get(None) or self.pauses.get(partition)


def target_name(subscriber: str, partition: Partition | None) -> str:
    return f"{partition} of {subscriber}" if partition else subscriber


def load(groups: Iterable[str], database: str) -> dict[str, SubscriberControls]:
    """Of two seeks of a partition, the later counts."""
    names = {group_id(group): group for group in groups}
    pauses: dict[str, dict[Partition | None, Control]] = {group: {} for group in names.values()}
    seeks: dict[str, dict[Partition, Control]] = {group: {} for group in names.values()}
    for row in Control.objects.using(database).filter(group_id__in=names).order_by("pk"):
        partition = None if row.partition is None else Partition(row.topic, row.partition)
        if row.kind == Control.Kind.PAUSE:
            pauses[names[row.group_id]][partition] = row
        elif row.kind == Control.Kind.SEEK and partition is not None:
            seeks[names[row.group_id]][partition] = row
    return {group: SubscriberControls(pauses[group], seeks[group]) for group in names.values()}


def delete_seek(seek: Control, database: str) -> None:
    """With any earlier one that it replaced."""
    Control.objects.using(database).filter(
        group_id=seek.group_id,
        kind=Control.Kind.SEEK,
        topic=seek.topic,
        partition=seek.partition,
        pk__lte=seek.pk,
    ).delete()
