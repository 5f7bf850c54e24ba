"""The outbox page, and retry and discard for rows that the broker refuses."""

from collections.abc import Callable
from typing import Any

from django import forms
from django.contrib import messages
from django.db import DatabaseError
from django.http import HttpRequest, HttpResponse

from eventbus.admin.pages import cleaned, confirm, log_action, page, redirect, url
from eventbus.conf import Connection, aliases, get_connection
from eventbus.operations.actions.copies import outbox_events
from eventbus.outbox import status
from eventbus.text import first_line


class _OutboxRowForm(forms.Form):
    connection = forms.ChoiceField(choices=lambda: [(alias, alias) for alias in aliases()])
    database = forms.CharField()
    id = forms.IntegerField()


def outbox_figures() -> dict[str, Any]:
    """Template context. The outbox may be in another database, whose outage must not be a 500."""
    connections = map(get_connection, aliases())
    try:
        return {"outboxes": [(c, each) for c in connections for each in status.outbox_statuses(c)]}
    except DatabaseError as error:
        return {"outbox_error": first_line(error)}


def outbox(request: HttpRequest) -> HttpResponse:
    figures = outbox_figures()
    connections = [] if "outbox_error" in figures else map(get_connection, aliases())
    stuck = [(each, row) for each in connections for row in status.stuck_rows(each)]
    return page(request, "outbox", "Outbox", stuck=stuck, **figures)


def retry(request: HttpRequest) -> HttpResponse:
    text = "The relay will send it at once, without waiting for its next attempt."
    return _act(request, status.retry_row, "Retry", "Retried", text)


def discard(request: HttpRequest) -> HttpResponse:
    text = "It will never be published. The same aggregate's later events will then be sent."
    return _act(request, status.discard_row, "Discard", "Discarded", text)


def _act(
    request: HttpRequest,
    act: Callable[[Connection, str, int], bool],
    verb: str,
    past: str,
    text: str,
) -> HttpResponse:
    data, back = cleaned(_OutboxRowForm(request.GET)), url(request, "outbox")
    connection, wanted = get_connection(data["connection"]), (data["database"], data["id"])
    row = next((r for r in status.stuck_rows(connection) if (r.database, r.id) == wanted), None)
    if row is not None and request.method != "POST":
        title = f"{verb} this {row.event_type} event?"
        items = [(row.aggregate_id, row.topic, row.error)]
        return confirm(request, title, text, verb, "Outbox", back, items=items)
    events = [] if row is None else outbox_events(row, discarding=verb == "Discard")
    if row is None or not act(connection, *wanted):
        return redirect(request, back, "That event is not stuck any more.", messages.WARNING)
    summary = f"{past} the outbox event {row.event_id}"
    details = f"It is {row.event_type} of {row.aggregate_id}, for {row.topic}."
    log_action(request, summary, details, connection=connection, events=events)
    return redirect(request, back, f"{summary}.")
