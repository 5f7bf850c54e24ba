"""`topics plan` and `topics apply`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator

from django.core.management.base import CommandError

from eventbus.brokers import broker_for
from eventbus.brokers.base import BrokerError
from eventbus.conf import Connection, aliases, get_connection
from eventbus.management.subcommands import Subcommand, log_of
from eventbus.operations.actions.topics import (
    TopicPlan,
    apply_plan,
    plan_topics,
    undeclared_missing_topics,
)
from eventbus.text import counted

_DIFFERS = 2


class TopicsCommand(Subcommand):
    """Compare the declared topics with the broker's, or make them match.

    plan changes nothing. apply creates topics and changes their settings; it never deletes.
    Exit status: 0 if the broker matches the declarations (after apply), 2 if it differs, 1 on an
    error.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument("action", choices=["plan", "apply"])
        parser.add_argument("--connection", help="a key of EVENTBUS; by default, all of them")
        parser.add_argument(
            "--add-partitions",
            action="store_true",
            help="let apply add partitions, which moves keys and can reorder their events",
        )

    def handle(self, options: Namespace) -> None:
        differing = failed = 0
        grow = options.add_partitions
        for alias in [options.connection] if options.connection else aliases():
            connection = get_connection(alias)
            for plan in self._plans(connection):
                self.stdout.write("\n".join(_describe(plan)))
                if plan.danger:
                    self.stderr.write(plan.danger)
                if not plan.differs:
                    continue
                try:
                    if options.action == "plan" or not self._apply(connection, plan, grow):
                        differing += 1
                except BrokerError as error:
                    self.stderr.write(f"    Failed. {error}")
                    failed += 1
            self._list_undeclared(connection)
        if failed:
            raise CommandError(f"{counted(failed, 'topic')} could not be changed.")
        if differing:
            verb = "differs" if differing == 1 else "differ"
            text = f"{counted(differing, 'topic')} {verb} from the settings."
            raise CommandError(text, returncode=_DIFFERS)

    def _plans(self, connection: Connection) -> list[TopicPlan]:
        if not broker_for(connection).capabilities.manages_topics:
            self.stdout.write(
                f'The broker of "{connection.alias}" makes topics on first use: '
                "there is nothing to do."
            )
            return []
        if not (plans := plan_topics(connection)):
            self.stdout.write(f'EVENTBUS["{connection.alias}"]["TOPICS"] declares no topics.')
        return plans

    def _list_undeclared(self, connection: Connection) -> None:
        """They are no difference, since another service may be about to create them."""
        capabilities = broker_for(connection).capabilities
        if capabilities.creates_topics or not capabilities.manages_topics:
            return
        for name, users in undeclared_missing_topics(connection).items():
            key = name.removeprefix(connection.prefixed(""))
            self.stdout.write(
                f"? {name}\n"
                f"    It is used by {', '.join(users)}, but is neither declared nor there.\n"
                f'    To create it, add "{key}": {{"PARTITIONS": 1}} to '
                f"{connection.setting('TOPICS')}, with the count that you want, and run apply."
            )

    def _apply(self, connection: Connection, plan: TopicPlan, grow: bool) -> bool:
        """Returns whether the topic now matches its declaration."""
        apply_plan(connection, plan, add_partitions=grow)
        needs_flag = plan.adds_partitions and not grow
        if plan.found is None:
            self.stdout.write("    Created.")
            self._log(connection, "Created", plan)
        elif plan.settings or (plan.adds_partitions and grow):
            self.stdout.write("    Changed its settings." if needs_flag else "    Changed.")
            self._log(connection, "Changed", plan)
        if needs_flag:
            self.stdout.write("    No partitions were added: that needs --add-partitions.")
        return not (needs_flag or plan.obstacles)

    def _log(self, connection: Connection, verb: str, plan: TopicPlan) -> None:
        """A deploy may apply the topics before it migrates, or without a database."""
        details = "; ".join(line.strip() for line in list(_describe(plan))[1:])
        try:
            log_of(connection).record(f"{verb} the topic {plan.wanted.name}", details)
        except Exception:
            self.stdout.write("    That is not in the action log: the database is not ready.")


def _describe(plan: TopicPlan) -> Iterator[str]:
    wanted, found = plan.wanted, plan.found
    if found is None:
        replication = wanted.replication or "the broker's default"
        yield f"+ {wanted.name}"
        yield f"    partitions: {wanted.partitions}"
        yield f"    replication: {replication}"
        yield from (f"    {name}: {value}" for name, value in wanted.config.items())
    else:
        yield f"{'~' if plan.differs else '='} {wanted.name}"
        if plan.adds_partitions:
            risk = "moves keys, so an aggregate's new events can overtake its old ones"
            if plan.holds_schedules:
                risk = "moves ids, so pending schedules can no longer be cancelled or replaced"
            yield f"    partitions: {found.partitions} -> {wanted.partitions} ({risk})"
        for name, (present, declared) in plan.settings.items():
            yield f"    {name}: {'(not set)' if present is None else present} -> {declared}"
    if plan.ignored:
        yield f"    not possible on this broker, and ignored: {', '.join(plan.ignored)}"
    yield from (f"    ! {obstacle}" for obstacle in plan.obstacles)
