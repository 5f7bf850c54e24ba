"""The outbox page, and retry and discard for rows that the broker refuses."""

from collections.abc import Callable, Sequence
from typing import cast

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse

from eventbus.admin.pages import BIGGEST_NUMBER, cleaned, confirm, log_action, page, redirect, url
from eventbus.admin.paging import numbered_page
from eventbus.conf import Connection, aliases, get_connection
from eventbus.operations.actions.copies import outbox_events
from eventbus.operations.health.outbox import (
    OutboxSummary,
    outbox_health,
    outbox_summaries,
    outbox_summary,
)
from eventbus.outbox import status


class _OutboxRowForm(forms.Form):
    connection = forms.ChoiceField(choices=lambda: [(alias, alias) for alias in aliases()])
    database = forms.CharField()
    id = forms.IntegerField(min_value=0, max_value=BIGGEST_NUMBER)
    page = forms.IntegerField(required=False)


_StuckEntry = tuple[Connection, bool, status.StuckRow]
"""A row, with its connection and whether its relay is alive."""


class _StuckRows:
    """The stuck rows of each outbox in turn. Only the slice that is asked for is read."""

    def __init__(self, summaries: Sequence[OutboxSummary]) -> None:
        self._outboxes = [(each.connection, box) for each in summaries for box in each.statuses]

    def __len__(self) -> int:
        return sum(outbox.failed for _, outbox in self._outboxes)

    def __getitem__(self, wanted: slice) -> list[_StuckEntry]:
        found, first = [], 0
        for connection, outbox in self._outboxes:
            start, stop = max(0, wanted.start - first), min(outbox.failed, wanted.stop - first)
            if start < stop:
                rows = status.stuck_slice(connection, outbox.database, start, stop)
                found += [(connection, outbox.relay is not None, row) for row in rows]
            first += outbox.failed
        return found


def outbox(request: HttpRequest) -> HttpResponse:
    summaries = outbox_summaries()
    rows = cast(Sequence[_StuckEntry], _StuckRows(summaries))
    return page(
        request,
        "outbox",
        "Outbox",
        outboxes=summaries,
        outbox_health=outbox_health(summaries),
        is_readable=not any(each.error for each in summaries),
        stuck=numbered_page(request, rows, order="oldest first"),
    )


def retry(request: HttpRequest) -> HttpResponse:
    text = "It will be queued for the relay, without waiting for its next attempt."
    outcome = "is queued for another attempt, and leaves this list if the broker takes it"
    return _act(request, status.retry_row, "Retry", "Retried", text, outcome)


def discard(request: HttpRequest) -> HttpResponse:
    text = "It will never be published. The same aggregate's later events will then be sent."
    return _act(request, status.discard_row, "Discard", "Discarded", text, "is discarded")


def _act(
    request: HttpRequest,
    act: Callable[[Connection, str, int], bool],
    verb: str,
    past: str,
    text: str,
    outcome: str,
) -> HttpResponse:
    data, back = cleaned(_OutboxRowForm(request.GET)), url(request, "outbox")
    if data["page"]:
        back += f"?page={data['page']}"
    connection, wanted = get_connection(data["connection"]), (data["database"], data["id"])
    row = status.stuck_row(connection, *wanted)
    if row is not None and request.method != "POST":
        title = f"{verb} this {row.event_type} event?"
        items = [(row.aggregate_id, row.topic, row.error)]
        return confirm(request, title, text, verb, "Outbox", back, items=items)
    events = [] if row is None else outbox_events(row, discarding=verb == "Discard")
    if row is None or not act(connection, *wanted):
        return redirect(request, back, "That event is not stuck any more.", messages.WARNING)
    details = f"It is {row.event_type} of {row.aggregate_id}, for {row.topic}."
    summary = f"{past} the outbox event {row.event_id}"
    log_action(request, summary, details, connection=connection, events=events)
    message = f"The outbox event {row.event_id} {outcome}."
    if any(
        each.relay for each in outbox_summary(connection).statuses if each.database == wanted[0]
    ):
        return redirect(request, back, message)
    message += " No relay is alive, so nothing is sent until one starts."
    return redirect(request, back, message, messages.WARNING)
