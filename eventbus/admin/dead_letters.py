"""The list of dead letters, the page of one, and replay and discard."""

from datetime import UTC, datetime
from urllib.parse import urlencode

from django import forms
from django.contrib import messages
from django.http import Http404, HttpRequest, HttpResponse

from eventbus import clock
from eventbus.admin import pages
from eventbus.admin.pages import BIGGEST_NUMBER, cleaned, page, redirect, url
from eventbus.conf import aliases, get_connection
from eventbus.models import DeadLetter
from eventbus.operations.actions import dead_letters as actions
from eventbus.operations.actions.events import shown_events, source_of
from eventbus.operations.health import dead_letters
from eventbus.text import counted

State = DeadLetter.State

_ROWS_A_PAGE = 50
_MOST_SHOWN = 20
_FILTERS = ("connection", "subscriber", "handler", "error_type", "q")


class _DeadLetterFilterForm(forms.Form):
    connection = forms.ChoiceField(choices=lambda: [(a, a) for a in aliases()], required=False)
    subscriber = forms.CharField(required=False)
    handler = forms.CharField(required=False)
    error_type = forms.CharField(required=False)
    q = forms.CharField(required=False)
    below = forms.IntegerField(required=False, min_value=0, max_value=BIGGEST_NUMBER)
    all = forms.BooleanField(required=False)


class _ConfirmationForm(forms.Form):
    shown_at = forms.FloatField(min_value=0, max_value=2**35)


class _DeadLetterSelection:
    """The rows that a request's query string selects."""

    def __init__(self, request: HttpRequest) -> None:
        self.data = data = cleaned(_DeadLetterFilterForm(request.GET))
        self.filters = {name: data[name] for name in _FILTERS if data[name]}
        self.is_narrowed = bool(self.filters.keys() - {"connection"})
        self.alias: str = data["connection"] or aliases()[0]
        number = forms.IntegerField(min_value=0, max_value=BIGGEST_NUMBER)
        try:
            self.ids: list[int] = [number.clean(each) or 0 for each in request.GET.getlist("id")]
        except forms.ValidationError:
            raise Http404("A dead letter's id is a number.") from None
        self.in_scope = dead_letters.stored(
            self.alias, ids=self.ids, subscriber=data["subscriber"] or None, key=data["q"] or None
        )
        cause = {name: data[name] for name in ("handler", "error_type") if data[name]}
        self.failed = self.in_scope.filter(state=State.FAILED, **cause)

    def query(self, **more: object) -> str:
        return urlencode(self.filters | more)


def listing(request: HttpRequest) -> HttpResponse:
    selection = _DeadLetterSelection(request)
    causes, rows = dead_letters.causes(selection.failed), selection.failed
    if (below := selection.data["below"]) is not None:
        rows = rows.filter(pk__lt=below)
    letters = list(dead_letters.without_payloads(rows).order_by("-pk")[: _ROWS_A_PAGE + 1])
    shown = letters[:_ROWS_A_PAGE]
    held = dead_letters.held_behind(shown, selection.alias)
    return page(
        request,
        "dead_letters",
        "Dead letters",
        selection=selection,
        connections=aliases(),
        total=sum(cause.failed for cause in causes),
        causes=[
            (
                c,
                selection.query(
                    subscriber=c.subscriber, handler=c.handler, error_type=c.error_type
                ),
            )
            for c in causes[:_MOST_SHOWN]
        ],
        more_causes=max(0, len(causes) - _MOST_SHOWN),
        letters=[(each, held.get(each.lane_id, 0) if each.holds_lane else None) for each in shown],
        older=selection.query(below=shown[-1].pk) if len(letters) > _ROWS_A_PAGE else None,
        backlogs=dead_letters.backlogs(selection.in_scope, _MOST_SHOWN),
        orphans=[] if selection.is_narrowed else dead_letters.orphans(selection.alias),
    )


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    selection = _DeadLetterSelection(request)
    if (
        letter := dead_letters.stored(selection.alias, ids=[min(pk, BIGGEST_NUMBER)]).first()
    ) is None:
        text = f"Dead letter {pk} is gone: it has been handled or discarded."
        return redirect(request, _list_url(request, selection), text, messages.WARNING)
    events = []
    if request.user.has_perm(pages.PAYLOADS):
        source = source_of(get_connection(selection.alias), letter.topic)
        events = shown_events(source, letter.record, pages.BROKER_TIMEOUT)
    lane = dead_letters.without_payloads(dead_letters.lane_of(letter, selection.alias))
    return page(
        request,
        "dead_letter",
        f"{letter.event_type or 'An event'} of {letter.aggregate_id or 'no aggregate'}",
        selection=selection,
        letter=letter,
        event=events[min(letter.index, len(events) - 1)] if events else None,
        lane=lane[:_MOST_SHOWN],
        lane_size=lane.count(),
        holder=lane.filter(state=State.FAILED, holds_lane=True).first(),
    )


def replay(request: HttpRequest) -> HttpResponse:
    text = (
        "Each will run again with fresh attempts, followed by the events held behind it. One that "
        "fails again comes back to the list."
    )
    return _act(request, "Replay", text)


def discard(request: HttpRequest) -> HttpResponse:
    text = "The handler will never get what is discarded. The events held behind it will then run."
    return _act(request, "Discard", text)


def _act(request: HttpRequest, verb: str, text: str) -> HttpResponse:
    """Confirms on GET and acts on POST. It spares rows that failed after the confirmation."""
    selection = _DeadLetterSelection(request)
    back = _list_url(request, selection)
    if not (selection.ids or selection.data["all"]):
        return redirect(request, back, "Select the dead letters first.", messages.WARNING)
    if request.method == "POST":
        seconds = cleaned(_ConfirmationForm(request.POST))["shown_at"]
        shown_at = clock.for_database(datetime.fromtimestamp(seconds, UTC))
        act = actions.discard if verb == "Discard" else actions.replay
        log = pages.log_of(request, get_connection(selection.alias))
        count = act(selection.failed.filter(failed_at__lte=shown_at), log)
    else:
        shown_at = clock.now()
        if count := selection.failed.count():
            rows = dead_letters.without_payloads(selection.failed).order_by("-pk")[:_MOST_SHOWN]
            title = f"{verb} {counted(count, 'dead letter')}?"
            details = {
                "fields": {"shown_at": shown_at.timestamp()},
                "items": [(row.aggregate_id, row.handler, row.error) for row in rows],
                "unshown": max(0, count - _MOST_SHOWN),
            }
            return pages.confirm(request, title, text, verb, "Dead letters", back, **details)
    if not count:
        return redirect(request, back, "Those dead letters have been dealt with.", messages.WARNING)
    which = (
        f"Ids: {', '.join(map(str, selection.ids))}"
        if selection.ids
        else f"Filter: {selection.filters}"
    )
    letters = counted(count, "dead letter")
    pages.log_in_admin(request, f"{verb}ed {letters}", f"{which}.", selection.data["subscriber"])
    return redirect(request, back, f"{letters} will be {verb.lower()}ed.")


def _list_url(request: HttpRequest, selection: _DeadLetterSelection) -> str:
    return f"{url(request, 'dead_letters')}?{selection.query()}".rstrip("?")
