"""`cutover`."""

from argparse import ArgumentParser, Namespace

from django.core.management.base import CommandError

from eventbus.brokers.base import BrokerError
from eventbus.conf import get_connection
from eventbus.management.display import print_table
from eventbus.management.subcommands import Subcommand, confirm, log_of
from eventbus.operations.actions.cutover import steps
from eventbus.operations.actions.cutover.plan import (
    CutoverPlan,
    KafkaTarget,
    SourceLog,
    plan_cutover,
    stranded_dead_letters,
)
from eventbus.text import counted


class CutoverCommand(Subcommand):
    """Move from the database broker to Kafka.

    Stop the consumers and relays first. Web processes may go on publishing. It shows its plan and
    asks, then copies unhandled events and pending schedules. If it is interrupted, run it again.
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        action = parser.add_mutually_exclusive_group(required=True)
        action.add_argument("--to", metavar="URL", help="as in kafka://host1:9092,host2:9092")
        text = "give up an unfinished cutover, and go on with the database"
        action.add_argument("--cancel", action="store_true", help=text)
        parser.add_argument("--yes", action="store_true", help="do not ask")
        parser.add_argument("--connection", default="default", help="a key of EVENTBUS")

    def handle(self, options: Namespace) -> None:
        source = SourceLog(get_connection(options.connection))
        with source.kept_connected():
            if options.cancel:
                steps.cancel(source, self._say)
                log_of(source.connection).record("Cancelled the cutover")
                self._say("The log is open. Delete any topics that the cutover made on Kafka.")
            else:
                self._move(source, KafkaTarget(source.connection, options.to), ask=not options.yes)

    def _move(self, source: SourceLog, target: KafkaTarget, *, ask: bool) -> None:
        plan = plan_cutover(source, target)
        if plan.is_copied:
            self._say(f"The log has been copied to {target.url} already.")
            if letters := stranded_dead_letters(source):
                self._say(
                    f"! This project had {counted(letters, 'dead letter')} at the time, at offsets "
                    "that Kafka does not have. Publish those events again, and discard the rows."
                )
        else:
            self._show(plan, f'the log in the database "{source.database}" to {target.url}')
            if plan.blockers:
                count = counted(len(plan.blockers), "thing")
                raise CommandError(f"Nothing was moved, because of {count} in the way.")
            if ask:
                confirm("Move the log? It cannot be moved back.")
        try:
            steps.cut_over(source, target, self._say)
        except BrokerError as error:
            raise CommandError(f"{error} The cutover has not finished. Run it again.") from error
        if not plan.is_copied:
            log_of(source.connection).record("Moved the log from the database to Kafka")
        settings = " and ".join(each.setting("URL") for each in source.connections)
        self._say(f"The cutover has finished. Set {settings} to {target.url}, and start consume.")

    def _show(self, plan: CutoverPlan, what: str) -> None:
        self._say(f"This moves {what}.\n\n")
        topics = [
            (
                copy.spec.name,
                "exists" if copy.spec.name in plan.existing else "to create",
                copy.spec.partitions,
                None if copy.holds_schedules else copy.size,
                copy.size if copy.holds_schedules else None,
            )
            for copy in plan.copies
        ]
        print_table(self.stdout, ("Topic", "On Kafka", "Partitions", "Events", "Schedules"), topics)
        groups = [
            (group, copy.spec.name, count)
            for copy in plan.copies
            for group, count in sorted(copy.unhandled.items())
        ]
        if groups:
            self._say("")
            print_table(self.stdout, ("Group", "Topic", "Yet to handle"), groups)
        self._say("")
        if plan.foreign_groups:
            self._say(
                f"These groups move too, but are not this project's: "
                f"{', '.join(plan.foreign_groups)}. Their dead letters may be in another database. "
                "Before you go on, run this command without --yes in each service that owns one."
            )
        for blocker in plan.blockers:
            self._say(f"! {blocker}")

    def _say(self, line: str) -> None:
        self.stdout.write(line)
        self.stdout.flush()
