"""Where a member begins each partition that it is given."""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime

from eventbus.brokers.kafka.admin import KafkaAdmin
from eventbus.brokers.kafka.errors import logger
from eventbus.brokers.offsets import report_jump, resume_at
from eventbus.core.records import Checkpoint, Partition
from eventbus.ports.broker import Assignment, BrokerError, BrokerUnavailable, Membership, Span

_TIMEOUT = 5.0

Commit = Callable[[Mapping[Partition, Checkpoint]], Mapping[Partition, BrokerError]]


class Starts:
    """Every offset that it gives is the group's commit by then. It raises rather than guess."""

    def __init__(self, admin: KafkaAdmin, membership: Membership) -> None:
        self._admin = admin
        self._membership = membership
        self._resolved: dict[Partition, int] = {}
        """Kept until it is committed, so that a retry does not move "latest" on."""

    def look_up(self, partitions: Sequence[Partition], commit: Commit) -> list[Assignment]:
        if not partitions:
            return []
        group = self._membership.group
        everything = self._admin.partitions(sorted({each.topic for each in partitions}), _TIMEOUT)
        if unknown := set(partitions).difference(everything):
            raise BrokerUnavailable(f"Kafka does not list {min(unknown)} yet.")
        commits = self._admin.commits({group: everything}, _TIMEOUT)[group]
        begun = {partition.topic for partition in commits}
        new = [partition for partition in everything if partition.topic not in begun]
        spans = self._admin.spans_of([*{*partitions, *new}], _TIMEOUT, reaching=[commits])
        self._resolve({each: spans[each] for each in new if each not in self._resolved})

        # Other members' partitions too, or they would take theirs for later additions.
        moves = {each: Checkpoint(at) for each, at in self._resolved.items() if each not in commits}
        assignments = []
        for partition in partitions:
            stored = commits.get(partition) or moves.get(partition)
            offset = resume_at(stored.level if stored else None, spans[partition])
            if stored is None or stored.level != offset:
                stored = moves[partition] = Checkpoint(offset)
            assignments.append(
                Assignment(
                    partition=partition,
                    offset=offset,
                    metadata=stored.metadata,
                    end=spans[partition].end,
                    fresh=partition not in commits,
                )
            )
        for error in commit(moves).values():
            raise error
        self._resolved.clear()
        for partition in moves.keys() & commits.keys():
            report_jump(logger, group, partition, commits[partition].level, moves[partition].level)
        return assignments

    def _resolve(self, spans: Mapping[Partition, Span]) -> None:
        start = self._membership.start
        if spans and isinstance(start, datetime):
            found = self._admin.offsets_at(list(spans), start, _TIMEOUT)
            self._resolved |= {each: min(found[each], span.end) for each, span in spans.items()}
        else:
            for partition, span in spans.items():
                self._resolved[partition] = span.end if start == "latest" else span.start
