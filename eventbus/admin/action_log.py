"""The log of operators' actions, the events that each applied to, and restoring a discard."""

from urllib.parse import urlencode

from django import forms
from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse

from eventbus import clock
from eventbus.admin import pages
from eventbus.admin.pages import BIGGEST_NUMBER, BROKER_TIMEOUT, cleaned, page, redirect, url
from eventbus.admin.paging import numbered_page
from eventbus.conf import aliases, get_connection
from eventbus.models import DeadLetter
from eventbus.operations import action_log
from eventbus.operations.actions import copies, edits, restores
from eventbus.text import counted

_EVENTS_A_ROW = 3
_MOST_CONFIRMED = 20


class _LogFilterForm(forms.Form):
    connection = forms.ChoiceField(choices=lambda: [(a, a) for a in aliases()], required=False)
    q = forms.CharField(required=False, max_length=255)
    event = forms.IntegerField(required=False, min_value=0, max_value=BIGGEST_NUMBER)


class _LogScope:
    def __init__(self, request: HttpRequest) -> None:
        data = cleaned(_LogFilterForm(request.GET))
        self.connection = get_connection(data["connection"] or aliases()[0])
        self.search: str = data["q"]
        self.event: int | None = data["event"]
        self.query = urlencode({name: data[name] for name in ("connection", "q") if data[name]})


def listing(request: HttpRequest) -> HttpResponse:
    scope = _LogScope(request)
    entries = action_log.entries(scope.connection, scope.search)
    shown = numbered_page(request, entries, labels=("Newer", "Older"))
    samples = action_log.samples(shown.rows, scope.connection.database, _EVENTS_A_ROW)
    return page(
        request,
        "log",
        "Log",
        scope=scope,
        connections=aliases(),
        page=shown,
        entries=[(each, samples.get(each.pk)) for each in shown.rows],
    )


def entry(request: HttpRequest, pk: int) -> HttpResponse:
    scope = _LogScope(request)
    action = action_log.entries(scope.connection).filter(pk=min(pk, BIGGEST_NUMBER)).first()
    if action is None:
        raise Http404(f"The log has no entry {pk}.")
    events = action_log.affected_events(scope.connection).filter(action_id=pk)
    found = events.filter(action_log.naming(scope.search))
    is_narrowed = bool(scope.search) and found.exists()
    shown = action_log.without_copies(found if is_narrowed else events).order_by("pk")
    return page(
        request,
        "log_entry",
        action.summary,
        scope=scope,
        action=action,
        is_narrowed=is_narrowed,
        page=numbered_page(request, shown),
        restorable=restores.restorable(scope.connection).filter(action_id=pk).count(),
        now=clock.for_database(),
    )


def event(request: HttpRequest, pk: int) -> HttpResponse:
    """A discarded event, or an edited one's original."""
    scope = _LogScope(request)
    connection = scope.connection
    found = action_log.affected_events(connection).filter(pk=min(pk, BIGGEST_NUMBER)).first()
    if found is None or (row := copies.row_of(found)) is None:
        raise Http404("The log has no copy of that event. A discarded one is kept for 7 days.")
    is_edit = found.edited_data is not None and isinstance(row, DeadLetter)
    return page(
        request,
        "log_event",
        f"{found.event_type or 'An event'} of {found.aggregate_id or 'no aggregate'}",
        scope=scope,
        affected=found,
        action=action_log.entries(connection).get(pk=found.action_id),
        row=row,
        event=copies.shown_event(row, connection, BROKER_TIMEOUT),
        is_edit=is_edit,
        changes=edits.logged_diff(found, connection, BROKER_TIMEOUT),
        is_restorable=restores.restorable(connection).filter(pk=pk).exists(),
    )


def restore(request: HttpRequest, pk: int) -> HttpResponse:
    """Restores what the entry discarded, or only its `event`."""
    scope = _LogScope(request)
    back = f"{url(request, 'log_entry', pk)}?{scope.query}".rstrip("?")
    events = restores.restorable(scope.connection).filter(action_id=min(pk, BIGGEST_NUMBER))
    if scope.event is not None:
        events = events.filter(pk=scope.event)
    if request.method != "POST" and (count := events.count()):
        text = (
            "A dead letter returns to the list, to be replayed, and an outbox event is sent. "
            "Either comes after its aggregate's later events, if those have gone ahead."
        )
        shown = action_log.without_copies(events).order_by("pk")[:_MOST_CONFIRMED]
        items = [(each.aggregate_id, each.event_type, each.handler) for each in shown]
        title, unshown = f"Restore {counted(count, 'event')}?", count - len(items)
        return pages.confirm(
            request, title, text, "Restore", "Log", back, items=items, unshown=unshown
        )
    is_post, log = request.method == "POST", pages.log_of(request, scope.connection)
    if not (outcome := restores.restore(events, log) if is_post else ""):
        text = "Nothing is left to restore: it has been restored, or its 7 days are over."
        return redirect(request, f"{url(request, 'log')}?{scope.query}", text, messages.WARNING)
    pages.log_in_admin(request, "Restored discarded events", outcome)
    return redirect(request, back, outcome)
