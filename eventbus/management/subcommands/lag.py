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
from eventbus.operations.health.stalls import blocker_name
from eventbus.operations.health.status import Health, HealthStatus
from eventbus.operations.health.subscribers import known_subscribers, subscriber_named
from eventbus.operations.health.tenants import largest_tenants
from eventbus.operations.reporting.reports import Blocker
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
        if not error:
            self._print_tables(judged)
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

    def _print_tables(self, judged: list[tuple[SubscriberSnapshot, Health]]) -> None:
        partitions: list[list[Any]] = []
        tenants: list[list[Any]] = []
        deferred: list[list[Any]] = []
        for snapshot, health in judged:
            name = snapshot.config.name
            partitions += map(_cells, _partitions(snapshot, health))
            tenants += [
                [name, each.tenant or "(none)", each.waiting, each.stored]
                for each in largest_tenants(snapshot)
            ]
            deferred += [
                [name, blocker_name(each), each.handler, duration(each.age), _due(each)]
                for each in snapshot.deferred
            ]
        for titles, rows in [
            (_TITLES, partitions),
            (("Subscriber", "Tenant", "Waiting", "In the database"), tenants),
            (("Subscriber", "Deferred", "Handler", "For", "Asked again"), deferred),
        ]:
            if rows:
                print_table(self.stdout, titles, rows)
                self.stdout.write("")

    def _print_json(self, judged: list[tuple[SubscriberSnapshot, Health]]) -> None:
        rows = []
        for snapshot, health in judged:
            shared = _subscriber(snapshot, health)
            rows += [row | shared for row in _partitions(snapshot, health)]
        self.stdout.write(json.dumps(rows, indent=2))
        for snapshot, _ in judged:
            for topic in snapshot.missing_topics:
                self.stderr.write(f'{snapshot.config.name} reads "{topic}", which does not exist.')


def _line(subject: str, health: Health) -> str:
    return plain(f"{subject} {health.status.label}. {health.reason} {health.advice}".rstrip())


def _due(deferred: Blocker) -> str:
    return f"in {duration(deferred.retry_in)}" if deferred.retry_in else "now"


def _subscriber(snapshot: SubscriberSnapshot, health: Health) -> dict[str, Any]:
    return {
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
        "tenants": [
            {"tenant": each.tenant or None, "waiting": each.waiting, "stored": each.stored}
            for each in largest_tenants(snapshot)
        ],
        "deferred": snapshot.deferred_count,
        "longest_deferred": [
            {"aggregate_id": e.aggregate_id, "handler": e.handler, "seconds": round(e.age, 1)}
            for e in snapshot.deferred
        ],
    }


def _partitions(snapshot: SubscriberSnapshot, health: Health) -> list[dict[str, Any]]:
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
        }
        for entry in snapshot.partitions
    ]


def _cells(row: dict[str, Any]) -> list[Any]:
    figures = [row[name] for name in ("partition", "committed", "end", "lag")]
    oldest = duration(row["lag_seconds"]) if row["lag"] else None
    return [row["subscriber"], row["topic"], *figures, oldest, HealthStatus(row["status"]).label]
