"""What the benchmarks that have their own servers and tables share."""

import argparse
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Protocol, TypeVar

import django
from django.core.management import call_command
from django.db import connection

Bench = TypeVar("Bench")


class TableRow(Protocol):
    """As text, it is a line of a Markdown table."""

    @property
    def met(self) -> bool: ...


Row = TypeVar("Row", bound=TableRow)


def run(
    description: str | None,
    head: str,
    start: Callable[[float], AbstractContextManager[Bench]],
    measurements: Mapping[str, Callable[[Bench], Iterable[Row]]],
    as_line: Callable[[Row], str] = str,
) -> int:
    """Prints the table that the command line asks for. Returns 1 if a target is missed."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="measurement", help="default: all")
    parser.add_argument("--scale", type=float, default=1.0, help="a fraction of the full size")
    options = parser.parse_args()
    if unknown := set(options.names) - measurements.keys():
        parser.error(f"{min(unknown)} is not one of {', '.join(measurements)}")
    if not options.scale > 0:
        parser.error("--scale must be above 0")
    all_met = True
    with start(options.scale) as bench:
        print(f"\n{head}\n{'| --- ' * (head.count('|') - 1)}|")
        for name in options.names or measurements:
            for row in measurements[name](bench):
                print(as_line(row), flush=True)
                all_met &= row.met
    return 0 if all_met else 1


@contextmanager
def django_project(folder: Path, settings: str) -> Iterator[None]:
    """Migrated, for this process and for those that it starts."""
    (folder / "bench_settings.py").write_text(settings)
    sys.path.insert(0, str(folder))
    os.environ.update(DJANGO_SETTINGS_MODULE="bench_settings", PYTHONPATH=str(folder))
    django.setup()
    try:
        call_command("migrate", verbosity=0)
        yield
    finally:
        connection.close()
