"""`contracts write` and `contracts check`."""

import textwrap
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path

from django.core.management.base import CommandError

from eventbus.declare.errors import ConfigurationError
from eventbus.management.display import plain
from eventbus.management.subcommands import Subcommand
from eventbus.operations.contracts.findings import Finding
from eventbus.operations.contracts.introspection import CurrentCode
from eventbus.operations.contracts.judgement import is_own, judge
from eventbus.operations.contracts.lock import default_path, is_current, read_lock, write_lock
from eventbus.text import counted


class ContractsCommand(Subcommand):
    """Save the events' contracts in events.lock, or check today's classes against such files.

    `check` asks whether today's code can read what is already published, and whether deployed
    readers can read what today's code publishes. It exits 1 on a break. Neither action needs a
    broker or a database.

        manage.py eventbus contracts write
        manage.py eventbus contracts check events.lock ../billing/events.lock
    """

    def add_arguments(self, parser: ArgumentParser) -> None:
        actions = parser.add_subparsers(dest="action", required=True, metavar="ACTION")
        text = "save today's contracts, unless they break those that the file has"
        write = actions.add_parser("write", help=text, description=text)
        write.add_argument(
            "file", nargs="?", type=Path, metavar="FILE", help="default: events.lock"
        )
        write.add_argument("--accept", action="store_true", help="save them in spite of breaks")
        text = "compare today's classes with this service's file, and with other services'"
        check = actions.add_parser("check", help=text, description=text)
        check.add_argument(
            "files", nargs="*", type=Path, metavar="FILE", help="default: events.lock"
        )

    def handle(self, options: Namespace) -> None:
        if options.action == "write":
            self._write(CurrentCode(), options.file or default_path(), accept=options.accept)
        else:
            self._check(CurrentCode(), options.files or [default_path()])

    def _write(self, code: CurrentCode, path: Path, *, accept: bool) -> None:
        # An empty file, such as mktemp makes, holds nothing to lose.
        if path.exists() and path.stat().st_size:
            lock = read_lock(path)
            if is_current(lock, code.lock):
                self.stdout.write(f"{path} is up to date.")
                return
            breaks = self._show(judge(code, path, lock, own=True))
            if breaks and not accept:
                raise CommandError(
                    f"{path} was not written, because of {counted(breaks, 'break')}. Change the "
                    "code as advised, or add --accept if you have made sure that it is safe."
                )
        write_lock(path, code.lock)
        self.stdout.write(f"Wrote {counted(len(code.lock.events), 'event')} to {path}.")

    def _check(self, code: CurrentCode, paths: Sequence[Path]) -> None:
        failures = []
        for path in dict.fromkeys(paths):
            try:
                if breaks := self._check_file(code, path):
                    failures.append(f"{counted(breaks, 'break')} against {path}.")
            except ConfigurationError as error:
                failures.append(str(error))
        if failures:
            raise CommandError("\n".join(map(plain, failures)))

    def _check_file(self, code: CurrentCode, path: Path) -> int:
        lock = read_lock(path)
        own = is_own(code, path, lock)
        if breaks := self._show(judge(code, path, lock, own=own)):
            return breaks
        text = f"{path}: no breaks."
        if own and not is_current(lock, code.lock):
            text += " It is out of date: run `eventbus contracts write`."
        elif not own and not lock.topics & code.lock.topics:
            text += f' The service "{lock.service}" shares no topic with this one.'
        self.stdout.write(plain(text))
        return 0

    def _show(self, findings: Sequence[Finding]) -> int:
        """Prints the findings, and returns how many of them are breaks."""
        for finding in findings:
            level = "BREAK" if finding.is_break else "WARNING"
            details = (finding.who, finding.problem, f"Fix: {finding.fix}")
            self.stdout.write(f"{level} {plain(finding.subject)}")
            self.stdout.write(textwrap.indent("\n".join(map(plain, details)), "    ") + "\n\n")
        return sum(finding.is_break for finding in findings)
