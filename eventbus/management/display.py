"""Tables and progress bars for the commands."""

import contextlib
import json
import threading
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from django.core.management.base import OutputWrapper
from rich import box
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from rich.table import Table
from rich.text import Text

from eventbus.brokers.base import BrokerError
from eventbus.consumer.config import SubscriberConfig
from eventbus.consumer.service import SubscriberService
from eventbus.declare.handlers import Handler

_PIPE_WIDTH = 240
_MOST_EVENTS_NAMED = 3


def print_table(
    stdout: OutputWrapper, titles: Sequence[str], rows: Iterable[Sequence[Any]]
) -> None:
    """Cells are shown as text: neither markup nor terminal escapes in them take effect."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    rows = list(rows)
    for column, title in enumerate(titles):
        numeric = any(isinstance(row[column], int | float) for row in rows)
        table.add_column(title, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(_cell, row))
    on_terminal = stdout.isatty()
    console = Console(force_terminal=on_terminal, width=None if on_terminal else _PIPE_WIDTH)
    with console.capture() as capture:
        console.print(table)
    stdout.write("\n".join(line.rstrip() for line in capture.get().splitlines()))
    stdout.flush()


def _cell(value: Any) -> Text:
    if value is None:
        return Text()
    return Text(f"{value:,}" if isinstance(value, int) else plain(str(value)))


def plain(text: str) -> str:
    """Escapes line breaks and terminal control characters."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def print_json_list(stdout: OutputWrapper, items: Iterable[dict[str, Any]]) -> None:
    """Item by item, since there may be millions."""
    stdout.write("[", ending="")
    for index, item in enumerate(items):
        text = json.dumps(item, default=datetime.isoformat)
        stdout.write(f"{',' if index else ''}\n  {text}", ending="")
    stdout.write("\n]")


def print_diff(stdout: OutputWrapper, lines: Iterable[tuple[str, str]]) -> None:
    for sign, text in lines:
        stdout.write("  ..." if sign == "@" else f"{sign} {plain(text)}")


def print_handlers(stdout: OutputWrapper, configs: Sequence[SubscriberConfig]) -> None:
    rows = [
        (config.name, topic, handler.name, _events(handler), _runs_as(handler))
        for config in configs
        for topic, handlers in config.topics.items()
        for handler in handlers
    ]
    print_table(stdout, ("Subscriber", "Topic", "Handler", "Events", "Runs as"), rows)


def _events(handler: Handler) -> str:
    if handler.signature.events is None:
        return "all, undecoded" if handler.signature.shape == "record" else "all"
    names = sorted({cls.__wire__.name or cls.__name__ for cls in handler.signature.events.values()})
    more = len(names) - _MOST_EVENTS_NAMED
    return ", ".join(names[:_MOST_EVENTS_NAMED]) + (f" and {more} more" if more > 0 else "")


def _runs_as(handler: Handler) -> str:
    text = handler.policy.pool
    if handler.policy.batch:
        text += f", batch of {handler.policy.batch}"
    return f"{text}, dedupe" if handler.dedupe else text


@contextlib.contextmanager
def progress_bars(services: Sequence[SubscriberService]) -> Iterator[None]:
    """Shows a bar for each subscriber: what it has committed, out of that plus its lag."""
    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    progress = Progress(*columns, console=Console(stderr=True))
    bars = {service: progress.add_task(service.name, total=None) for service in services}
    began: dict[SubscriberService, int] = {}
    over = threading.Event()

    def update() -> None:
        for service, bar in bars.items():
            with contextlib.suppress(BrokerError):
                if positions := service.positions():
                    lag = sum(each.lag for each in positions)
                    reached = sum(each.offset_range.end for each in positions) - lag
                    done = reached - began.setdefault(service, reached)
                    progress.update(bar, completed=done, total=done + lag)

    def keep_updating() -> None:
        while not over.wait(0.5):
            update()

    with progress:
        update()
        threading.Thread(target=keep_updating, daemon=True).start()
        try:
            yield
            update()
        finally:
            over.set()
