"""`lag`: the console's overview, for a terminal or a script."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from django.core.management.base import CommandError

from eventbus.management.display import plain, print_table
from eventbus.management.subcommands import Subcommand
from eventbus.operations.health.gathering import subscriber_snapshots
from eventbus.operations.health.rules import Health, HealthStatus, health_of, partition_statuses
from eventbus.operations.health.snapshot import SubscriberSnapshot
from eventbus.operations.health.subscribers import known_subscribers, subscriber_named
from eventbus.text import duration

_TIMEOUT = 10.0
_TITLES = ("Subscriber", "Topic", "Partition", "Committed", "End", "Lag", "Oldest", "Status")


class LagCommand(Subcommand):
    """Show how far each subscriber is behind, as the broker sees it, and why.

    It exits non-zero only if the broker does not answer.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("subscribers", nargs="*", metavar="subscriber", help="default: all")
        parser.add_argument("--json", action="store_true", help="print a JSON list of partitions")

    def handle(self, options: Namespace) -> None:
        named = [subscriber_named(name) for name in dict.fromkeys(options.subscribers)]
        configs = named or known_subscribers()
        found = subscriber_snapshots(configs, _TIMEOUT)
        for snapshot in found:
            if snapshot.broker_error:
                raise CommandError(snapshot.broker_error)
        judged = [(snapshot, health_of(snapshot)) for snapshot in found]
        rows = [row for snapshot, health in judged for row in _rows(snapshot, health)]
        if options.json:
            self.stdout.write(json.dumps(rows, indent=2))
            for each in found:
                for topic in each.missing_topics:
                    self.stderr.write(f'{each.config.name} reads "{topic}", which does not exist.')
            return
        if not configs:
            self.stdout.write("There are no subscribers.")
        if rows:
            print_table(self.stdout, _TITLES, map(_cells, rows))
            self.stdout.write("")
        for snapshot, health in judged:
            line = f"{snapshot.config.name}: {health.status.label}. {health.reason} {health.advice}"
            self.stdout.write(plain(line.strip()))


def _rows(snapshot: SubscriberSnapshot, health: Health) -> list[dict[str, Any]]:
    statuses = partition_statuses(snapshot, health.status)
    owners = {partition: report.process for partition, report in snapshot.owners.items()}
    return [
        {
            "subscriber": snapshot.config.name,
            "topic": entry.topic,
            "partition": entry.number,
            "committed": entry.committed,
            "end": entry.end,
            "lag": entry.lag,
            "lag_seconds": round(snapshot.waited(entry), 1),
            "status": statuses[entry.partition],
            "owner": owners.get(entry.partition),
            "group": snapshot.config.group,
            "subscriber_status": health.status,
            "reason": health.reason,
        }
        for entry in snapshot.partitions
    ]


def _cells(row: dict[str, Any]) -> list[Any]:
    figures = [row[name] for name in ("partition", "committed", "end", "lag")]
    oldest = duration(row["lag_seconds"]) if row["lag"] else None
    return [row["subscriber"], row["topic"], *figures, oldest, HealthStatus(row["status"]).label]
