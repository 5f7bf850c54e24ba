"""`lag`: the console's overview, for a terminal or a script."""

import json
from argparse import ArgumentParser, Namespace
from typing import Any

from django.core.management.base import CommandError

from eventbus.management.display import plain, print_table
from eventbus.management.subcommands import Subcommand
from eventbus.operations.health.gathering import subscriber_snapshots
from eventbus.operations.health.outbox import outbox_health, outbox_summaries
from eventbus.operations.health.rules import health_of, other_findings, partition_statuses
from eventbus.operations.health.schedules import ScheduleSummaryQuery
from eventbus.operations.health.snapshot import SubscriberSnapshot
from eventbus.operations.health.status import Health, HealthStatus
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
        outboxes = outbox_summaries()
        # Named subscribers are all that was asked about.
        connections = [] if named or options.json else [each.connection for each in outboxes]
        queries = [ScheduleSummaryQuery(each, _TIMEOUT) for each in connections]
        found = subscriber_snapshots(configs, _TIMEOUT, outboxes)
        judged = [(snapshot, health_of(snapshot)) for snapshot in found]
        error = next((each.broker_error for each in found if each.broker_error), None)
        if options.json and not error:
            self._print_json(judged)
            return
        if not configs:
            self.stdout.write("There are no subscribers.")
        rows = [row for snapshot, health in judged for row in _rows(snapshot, health)]
        if rows and not error:
            print_table(self.stdout, _TITLES, map(_cells, rows))
            self.stdout.write("")
        # What the database knows, such as a pause, is worth saying without the broker too.
        out = self.stderr if options.json else self.stdout
        for snapshot, health in judged:
            out.write(_line(f"{snapshot.config.name}:", health))
            for finding in other_findings(snapshot, health):
                out.write(_line("  Also:", finding))
        if connections and (outbox := outbox_health(outboxes)):
            out.write(_line("The outbox:", outbox))
        for summary in (query.answer() for query in queries):
            for finding in summary.findings:
                if finding.status is not HealthStatus.OK:
                    out.write(_line("The scheduler:", finding))
        if error:
            raise CommandError(error)

    def _print_json(self, judged: list[tuple[SubscriberSnapshot, Health]]) -> None:
        rows = [row for snapshot, health in judged for row in _rows(snapshot, health)]
        self.stdout.write(json.dumps(rows, indent=2))
        for snapshot, _ in judged:
            for topic in snapshot.missing_topics:
                self.stderr.write(f'{snapshot.config.name} reads "{topic}", which does not exist.')


def _line(subject: str, health: Health) -> str:
    return plain(f"{subject} {health.status.label}. {health.reason} {health.advice}".rstrip())


def _rows(snapshot: SubscriberSnapshot, health: Health) -> list[dict[str, Any]]:
    statuses = partition_statuses(snapshot, health.status)
    owners = {partition: report.process for partition, report in snapshot.owners.items()}
    of_subscriber = {
        "group": snapshot.config.group,
        "subscriber_status": health.status,
        "reason": health.reason,
        "also": [
            {"status": each.status, "reason": each.reason}
            for each in other_findings(snapshot, health)
        ],
        "waiting": snapshot.waiting,
        "unsent": snapshot.unsent(),
        "draining": snapshot.stored.draining,
        "oldest_seconds": round(snapshot.oldest or 0, 1),
    }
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
            **of_subscriber,
        }
        for entry in snapshot.partitions
    ]


def _cells(row: dict[str, Any]) -> list[Any]:
    figures = [row[name] for name in ("partition", "committed", "end", "lag")]
    oldest = duration(row["lag_seconds"]) if row["lag"] else None
    return [row["subscriber"], row["topic"], *figures, oldest, HealthStatus(row["status"]).label]
