"""The outbox, and its rows that the broker will not take."""

from collections.abc import Callable

from django import forms
from django.contrib import messages
from django.http import HttpRequest, HttpResponse

from eventbus.admin.pages import cleaned, go, log, page, url
from eventbus.conf import Connection, aliases, get_connection
from eventbus.publishing import status


class _Row(forms.Form):
    connection = forms.ChoiceField(choices=lambda: [(alias, alias) for alias in aliases()])
    database = forms.CharField()
    id = forms.IntegerField()


def outbox(request: HttpRequest) -> HttpResponse:
    connections = [get_connection(alias) for alias in aliases()]
    return page(
        request,
        "outbox",
        "Outbox",
        outboxes=[(each, found) for each in connections for found in status.outbox_statuses(each)],
        stuck=[(each, row) for each in connections for row in status.stuck_rows(each)],
    )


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
    data, back = cleaned(_Row(request.GET)), url(request, "outbox")
    connection, wanted = get_connection(data["connection"]), (data["database"], data["id"])
    row = next((r for r in status.stuck_rows(connection) if (r.database, r.id) == wanted), None)
    if row is not None and request.method != "POST":
        return page(
            request,
            "confirm",
            f"{verb} this {row.event_type} event?",
            verb=verb,
            text=text,
            back=back,
            parent="Outbox",
            destroys=act is status.discard_row,
            items=[(row.aggregate_id or "no aggregate", row.topic, row.error)],
        )
    if row is None or not act(connection, *wanted):
        return go(request, back, "That event is not stuck any more.", messages.WARNING)
    summary = f"{past} the outbox event {row.event_id}"
    log(request, summary, f"It is {row.event_type} of {row.aggregate_id}, for {row.topic}.")
    return go(request, back, f"{summary}.")
