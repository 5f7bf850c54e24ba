"""Compares eventbus with other consumers on real servers, which it starts. Needs Linux.

It prints a Markdown table, and exits 1 if a target is missed.
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks import report
from benchmarks.flow import FLOW_WORKLOADS
from benchmarks.footprint import FOOTPRINT_WORKLOADS
from benchmarks.harness import Bench
from benchmarks.workloads import WORKLOADS, Row, Session
from tests.services import Kafka, Postgres, Redis

ON_KAFKA = WORKLOADS | FLOW_WORKLOADS | FOOTPRINT_WORKLOADS
# These have their own servers and tables.
OTHERS = ("publishing", "database", "jetstream", "console", "timeline")
DURABLE = {"fsync": "on", "full_page_writes": "on"}


def main() -> int:
    names = [*ON_KAFKA, *OTHERS]
    parser = argparse.ArgumentParser("make bench", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="workload", help=f"of: {', '.join(names)}")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each subject (default: 3)")
    parser.add_argument("--seconds", type=float, default=4, help="of each run (default: 4)")
    parser.add_argument("--no-peers", action="store_true", help="leave out other frameworks")
    parser.add_argument("--chart", type=Path, help="write the noop workload to this SVG file")
    options = parser.parse_args()
    if unknown := set(options.names) - set(names):
        parser.error(f"{min(unknown)} is not one of {', '.join(names)}")
    chosen = options.names or names
    rows = _measure([name for name in chosen if name in ON_KAFKA], options)
    others = [[sys.executable, "-m", f"benchmarks.{name}"] for name in chosen if name in OTHERS]
    failures = [subprocess.run(command).returncode for command in others]
    return int(any(failures) or not all(row.met for row in rows))


def _measure(names: list[str], options: argparse.Namespace) -> list[Row]:
    rows: list[Row] = []
    if not names:
        return rows
    with ExitStack() as stack:
        servers = (
            Kafka(heap="1g", jvm_options=()),
            Redis(persistent=False),
            Postgres(settings=DURABLE),
        )
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        bench = Bench(*map(stack.enter_context, servers), folder, options.seconds)
        session = Session(bench, options.rounds, with_peers=not options.no_peers)
        print(report.HEAD)
        for name in names:
            first = len(rows)
            for row in ON_KAFKA[name](session):
                rows.append(row)
                print(report.table_line(row))
            if name == "noop" and options.chart:
                figures = {each.name: each for row in rows[first:] for each in row.figures}
                title = "Events a second, with a no-op handler"
                options.chart.write_text(report.chart(title, list(figures.values())))
    return rows


sys.exit(main())
