"""The list of dead letters, the page of one, and replay, edit and discard."""

from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import urlencode

from django import forms
from django.contrib import messages
from django.core.exceptions import PermissionDenied
from django.db.models import Q, QuerySet
from django.http import Http404, HttpRequest, HttpResponse

from eventbus import clock
from eventbus.admin import pages
from eventbus.admin.pages import BIGGEST_NUMBER, cleaned, page, redirect, url
from eventbus.admin.paging import numbered_page
from eventbus.brokers.base import BrokerError
from eventbus.conf import aliases, get_connection
from eventbus.models import DeadLetter
from eventbus.operations.actions import copies, edits
from eventbus.operations.actions import dead_letters as actions
from eventbus.operations.health import dead_letters
from eventbus.operations.health.dead_letters import FAILING, RETRYING, FailureCause
from eventbus.operations.health.subscribers import OperationRefused
from eventbus.text import counted

State = DeadLetter.State

_MOST_SHOWN = 20
_MOST_MESSAGES_A_CAUSE = 8
_MOST_MESSAGES_CONFIRMED = 100
_MOST_GROUPED_BY_MESSAGE = 100_000
_FILTERS = ("connection", "subscriber", "handler", "error_type", "message", "error", "q")


class _DeadLetterFilterForm(forms.Form):
    connection = forms.ChoiceField(choices=lambda: [(a, a) for a in aliases()], required=False)
    subscriber = forms.CharField(required=False)
    handler = forms.CharField(required=False)
    error_type = forms.CharField(required=False)
    message = forms.RegexField(r"^[0-9a-f]{32,64}$", required=False)
    error = forms.CharField(required=False, max_length=2000)
    q = forms.CharField(required=False)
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
        rows = self.in_scope.filter(**cause)
        if data["message"]:
            rows = dead_letters.with_message(rows, data["message"])
        if data["error"]:
            rows = dead_letters.with_error_text(rows, data["error"])
        self.failed, self.retrying = rows.filter(state=State.FAILED), rows.filter(RETRYING)
        # An event that may yet succeed is never swept up by "all".
        self.chosen = rows.filter(FAILING) if self.ids else self.failed

    def query(self, **more: object) -> str:
        return urlencode(self.filters | more)

    def scope_query(self) -> str:
        """Without the filters on the error."""
        names = ("connection", "subscriber", "q")
        return urlencode({name: self.filters[name] for name in names if name in self.filters})


class _Group(NamedTuple):
    """A row of the table of causes. Without a `query`, it only counts rarer messages."""

    label: str
    cause: FailureCause
    failed: int
    query: str | None
    is_part: bool = False
    """It is one of several messages, under a row for all of its cause."""


def listing(request: HttpRequest) -> HttpResponse:
    selection = _DeadLetterSelection(request)
    causes = dead_letters.causes(selection.failed)
    total = sum(cause.failed for cause in causes)
    by_message = total <= _MOST_GROUPED_BY_MESSAGE
    failed = dead_letters.without_payloads(selection.failed).order_by("-failed_at", "-pk")
    letters = numbered_page(request, failed, labels=("Newer", "Older"))
    # Not by the time of the last attempt, or rows would jump about at each refresh.
    failing = dead_letters.without_payloads(selection.retrying).order_by("-pk")
    retrying = numbered_page(request, failing, size=_MOST_SHOWN, parameter="retrying")
    held = dead_letters.held_behind([*letters.rows, *retrying.rows], selection.alias)
    shown = [*letters.rows, *retrying.rows]
    return page(
        request,
        "dead_letters",
        "Dead letters",
        selection=selection,
        connections=aliases(),
        total=total,
        total_retrying=failing.count() if retrying.links else len(retrying.rows),
        groups=[g for c in causes[:_MOST_SHOWN] for g in _groups(selection, c, by_message)],
        more_causes=max(0, len(causes) - _MOST_SHOWN),
        by_message=by_message,
        message=shown[0].error if shown else "",
        letters=letters,
        failed=[(r, held.get(r.lane_id, 0) if r.holds_lane else None) for r in letters.rows],
        retrying=retrying,
        failing=[(row, held.get(row.lane_id, 0)) for row in retrying.rows],
        backlogs=dead_letters.backlogs(selection.in_scope, _MOST_SHOWN),
        orphans=[] if selection.is_narrowed else dead_letters.orphans(selection.alias),
    )


def _groups(selection: _DeadLetterSelection, cause: FailureCause, by_message: bool) -> list[_Group]:
    names = {"subscriber": cause.subscriber, "handler": cause.handler}
    names["error_type"] = cause.error_type
    whole = _Group(cause.error_type, cause, cause.failed, selection.query(**names))
    rows = dead_letters.of_cause(selection.failed, cause)
    found = dead_letters.messages(rows, _MOST_MESSAGES_A_CAUSE) if by_message else []
    parts = [
        _Group(
            m.text or cause.error_type, cause, m.failed, selection.query(**names, message=m.digest)
        )
        for m in found
    ]
    if len(parts) <= 1:
        return parts or [whole]
    if rest := max(0, cause.failed - sum(part.failed for part in parts)):
        parts.append(_Group("Other messages", cause, rest, None))
    return [whole, *(part._replace(is_part=True) for part in parts)]


def detail(request: HttpRequest, pk: int) -> HttpResponse:
    selection = _DeadLetterSelection(request)
    if (letter := _letter(selection, pk)) is None:
        if "X-Eventbus-Refresh" in request.headers:
            return page(request, "dead_letter", f"Dead letter {pk}", selection=selection)
        return _gone(request, selection, pk)
    event, changes = None, []
    if request.user.has_perm(pages.PAYLOADS) and "X-Eventbus-Refresh" not in request.headers:
        event = copies.shown_event(letter, get_connection(selection.alias), pages.BROKER_TIMEOUT)
        if letter.edited_data is not None:
            changes = edits.diff(event.data or b"", bytes(letter.edited_data))
    lane = dead_letters.without_payloads(dead_letters.lane_of(letter, selection.alias))
    holder = lane.filter(Q(state=State.FAILED, holds_lane=True) | RETRYING).first()
    return page(
        request,
        "dead_letter",
        f"{letter.event_type or 'An event'} of {letter.aggregate_id or 'no aggregate'}",
        selection=selection,
        letter=letter,
        is_failing=letter.state == State.FAILED or letter.is_retrying,
        event=event,
        changes=changes,
        lane=numbered_page(request, lane, order="in the order in which they will run"),
        lane_size=lane.count(),
        holder=holder if holder and holder.offset <= letter.offset else None,
    )


def edit(request: HttpRequest, pk: int) -> HttpResponse:
    """A POST checks the edit and shows its diff. Only a second, of the same text, replays it."""
    if not request.user.has_perm(pages.PAYLOADS):
        raise PermissionDenied
    selection = _DeadLetterSelection(request)
    if (letter := _letter(selection, pk)) is None:
        return _gone(request, selection, pk)
    back = f"{url(request, 'dead_letter', pk)}?{selection.query()}".rstrip("?")
    connection = get_connection(selection.alias)
    try:
        editor = edits.DeadLetterEditor(letter, connection)
        text = request.POST.get("data", "").replace("\r\n", "\n") if request.POST else editor.text
    except (BrokerError, OperationRefused) as refusal:
        return redirect(request, back, f"It cannot be edited. {refusal}", messages.ERROR)
    checked, problem, digest = None, "", edits.digest(editor.present, text)
    if request.method == "POST":
        try:
            checked = editor.check(text)
            if "replay" in request.POST and request.POST.get("checked") == digest:
                summary = editor.replay(checked, pages.log_of(request, connection))
                pages.log_in_admin(request, summary, subscriber=letter.subscriber)
                done = "1 dead letter will be replayed with the edit."
                return redirect(request, _list_url(request, selection), done)
        except (BrokerError, OperationRefused) as refusal:
            checked, problem = None, str(refusal)
    return page(
        request,
        "dead_letter_edit",
        f"Edit {letter.event_type or 'an event'} of {letter.aggregate_id or 'no aggregate'}",
        letter=letter,
        edits_value=editor.edits_value,
        text=text,
        lines=min(30, max(8, text.count("\n") + 2)),
        checked=checked,
        was_outdated=checked is not None and "replay" in request.POST,
        digest=digest,
        problem=problem,
        back=back,
    )


def replay(request: HttpRequest) -> HttpResponse:
    text = "Each will run again with fresh attempts. One that fails again comes back to the list."
    return _act(request, "Replay", text)


def discard(request: HttpRequest) -> HttpResponse:
    text = "The handler will not get what is discarded. For 7 days, the Log page can restore it."
    return _act(request, "Discard", text)


def _act(request: HttpRequest, verb: str, text: str) -> HttpResponse:
    """Confirms on GET and acts on POST. "All" spares rows that failed after the confirmation."""
    selection = _DeadLetterSelection(request)
    back, rows = _list_url(request, selection), selection.chosen
    if not (selection.ids or selection.data["all"]):
        return redirect(request, back, "Select the dead letters first.", messages.WARNING)
    if request.method != "POST":
        shown_at = clock.now()
        if count := rows.count():
            title = f"{verb} {counted(count, 'dead letter')}?"
            details = _confirmation(rows, count) | {"shown_at": shown_at.timestamp()}
            return page(
                request, "dead_letters_confirm", title, verb=verb, text=text, back=back, **details
            )
    else:
        seconds = cleaned(_ConfirmationForm(request.POST))["shown_at"]
        if not selection.ids:
            rows = rows.filter(
                failed_at__lte=clock.for_database(datetime.fromtimestamp(seconds, UTC))
            )
        act = actions.discard if verb == "Discard" else actions.replay
        which = _description(selection)
        count = act(rows, pages.log_of(request, get_connection(selection.alias)), which)
    if not count:
        return redirect(request, back, "Those dead letters have been dealt with.", messages.WARNING)
    letters = counted(count, "dead letter")
    pages.log_in_admin(request, f"{verb}ed {letters}", which, selection.data["subscriber"])
    # Not back to one message's list, where one that fails in a new way would not be seen.
    everything = f"{url(request, 'dead_letters')}?{selection.scope_query()}".rstrip("?")
    return redirect(request, everything, f"{letters} will be {verb.lower()}ed.")


def _confirmation(rows: QuerySet[DeadLetter], count: int) -> dict[str, object]:
    found = dead_letters.messages(rows, _MOST_MESSAGES_CONFIRMED)
    examples = dead_letters.without_payloads(rows).order_by("-pk")[:_MOST_SHOWN]
    return {
        "errors": found,
        "with_other_errors": max(0, count - sum(each.failed for each in found)),
        "released": dead_letters.released_by(rows),
        "examples": examples,
        "unshown": max(0, count - _MOST_SHOWN),
    }


def _description(selection: _DeadLetterSelection) -> str:
    if selection.ids:
        return f"Ids: {', '.join(map(str, selection.ids))}."
    chosen = {name: value for name, value in selection.filters.items() if name != "connection"}
    if "message" in chosen:
        chosen["message"] = selection.failed.values_list("error", flat=True).first()
    labels = {"q": "aggregate", "error": "error text", "error_type": "error"}
    terms = [f'{labels.get(name, name)} "{value}"' for name, value in chosen.items()]
    return f"All with {', '.join(terms)}." if terms else "All."


def _letter(selection: _DeadLetterSelection, pk: int) -> DeadLetter | None:
    return dead_letters.stored(selection.alias, ids=[min(pk, BIGGEST_NUMBER)]).first()


def _gone(request: HttpRequest, selection: _DeadLetterSelection, pk: int) -> HttpResponse:
    text = f"Dead letter {pk} is gone: it has been handled or discarded."
    return redirect(request, _list_url(request, selection), text, messages.WARNING)


def _list_url(request: HttpRequest, selection: _DeadLetterSelection) -> str:
    return f"{url(request, 'dead_letters')}?{selection.query()}".rstrip("?")
