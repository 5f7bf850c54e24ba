"""The timeline: one search, the story that it finds, and each event's payload."""

from typing import Any
from urllib.parse import urlencode

from django import forms
from django.http import HttpRequest, HttpResponse
from django.utils import timezone

from eventbus.admin.pages import BIGGEST_NUMBER, cleaned, page, url
from eventbus.admin.paging import cursor_page
from eventbus.admin.timeline_links import timeline_url
from eventbus.brokers.base import BrokerError
from eventbus.conf import aliases, get_connection
from eventbus.consumer.config import subscriber_configs
from eventbus.operations.health.subscribers import OperationRefused
from eventbus.operations.timeline import wording
from eventbus.operations.timeline.payloads import EventAddress, find_payload
from eventbus.operations.timeline.search import StoryQuery, find_story
from eventbus.operations.timeline.story import REPLAYING, EventState, StoryDelivery, StoryEvent
from eventbus.store.journal.entries import NOT_STORED, EntryKind

_SCHEDULES_TIMEOUT = 0.4
"""So that a story comes within a second, even if the broker is silent."""
_LONG_TIMEOUT = 20.0
_MOST_GAP_WARNINGS = 3
_DEEPEST_INDENT = 5
_TONES: dict[str, str] = {
    EntryKind.DONE: "ok",
    EntryKind.FAILED: "bad",
    **dict.fromkeys([EntryKind.RETRYING, EntryKind.SPLIT, EntryKind.HELD], "warn"),
    **dict.fromkeys([EntryKind.WAITING, EntryKind.RUNNING, EntryKind.DEFERRED], "info"),
    EventState.OUTBOX: "warn",
    EventState.SCHEDULED: "info",
    REPLAYING: "info",
}


class _StoryForm(forms.Form):
    aggregate = forms.CharField(required=False, max_length=255)
    before = forms.RegexField(r"^[0-9]{1,18}(\.[0-9]{1,18})*\Z", required=False)
    longer = forms.BooleanField(required=False)


class _PayloadForm(forms.Form):
    connection = forms.ChoiceField(choices=lambda: [(alias, alias) for alias in aliases()])
    topic = forms.CharField(max_length=500)
    id = forms.CharField(max_length=255, strip=False)
    partition = forms.IntegerField(required=False, min_value=0, max_value=2**31 - 1)
    offset = forms.IntegerField(required=False, min_value=0, max_value=BIGGEST_NUMBER - 1)
    letter = forms.IntegerField(required=False, min_value=0, max_value=BIGGEST_NUMBER)
    schedule = forms.CharField(required=False, strip=False, empty_value=None)
    sent_at = forms.FloatField(required=False, min_value=0)


def story(request: HttpRequest) -> HttpResponse:
    data, text = cleaned(_StoryForm(request.GET)), request.GET.get("q", "")
    aggregate = data["aggregate"] or None
    # What is pasted into the box may come with spaces. A link has the exact id.
    text = text if aggregate else text.strip()
    if not text:
        return page(request, "timeline", "Timeline")
    timeout = _LONG_TIMEOUT if data["longer"] else _SCHEDULES_TIMEOUT
    found = find_story(StoryQuery(text, aggregate, before=data["before"]), timeout)
    gaps = list(map(wording.gap_sentence, found.gaps))
    rows = [_event_row(request, event) for event in found.tree()]
    zone = timezone.get_current_timezone_name()
    return page(
        request,
        "timeline",
        "Timeline",
        q=text,
        aggregate=aggregate,
        page=cursor_page(
            request,
            rows,
            "before",
            found.older,
            summary=f"{wording.coverage(found)} Times are in {zone}." if found.journals else "",
        ),
        can_rerun={config.name for config in subscriber_configs() if not config.is_saga},
        has_older=found.older is not None,
        journal_is_off=None if found.journals else wording.coverage(found),
        warnings=[*gaps[-_MOST_GAP_WARNINGS:], *found.warnings],
        earlier_gaps=[*map(wording.gap_sentence, found.earlier_gaps), *gaps[:-_MOST_GAP_WARNINGS]],
        lacks_schedules=wording.LACKS_SCHEDULES if found.lacks_schedules else None,
        longer=data["longer"],
    )


def payload(request: HttpRequest) -> HttpResponse:
    data = cleaned(_PayloadForm(request.GET))
    address = EventAddress(connection=get_connection(data.pop("connection")), **data)
    found = error = None
    try:
        found = find_payload(address, _LONG_TIMEOUT)
    except (BrokerError, OperationRefused) as failure:
        error = str(failure)
    back = timeline_url(None, address.id, site=request.current_app)
    return page(request, "payload", "Payload", id=address.id, found=found, error=error, back=back)


def _event_row(request: HttpRequest, event: StoryEvent) -> dict[str, Any]:
    facts, state = event.facts, event.state
    row = {
        "facts": facts,
        "state": state,
        "label": wording.label(state),
        "tone": _TONES.get(state, "unknown"),
        "time": wording.moment(event.time, exact=state != EventState.SCHEDULED),
        "indent": min(event.depth, _DEEPEST_INDENT),
        # Past the deepest indent, and outside the story, only a link shows the cause.
        "names_cause": event.cause is None or event.depth > _DEEPEST_INDENT,
        "notes": wording.event_notes(event),
        "deliveries": list(map(_delivery_row, event.deliveries)),
        "passed_over": wording.passed_over_note(event),
        "unrecorded": event.unrecorded,
        "pending": event.pending if state == EventState.SCHEDULED else None,
    }
    if state not in (EventState.CANCELLED, EventState.DISCARDED):
        row["payload"] = f"{url(request, 'payload')}?{urlencode(_address_of(event))}"
    return row


def _delivery_row(delivery: StoryDelivery) -> dict[str, Any]:
    outcome = delivery.outcome
    return {
        "delivery": delivery,
        "outcome": outcome,
        "label": wording.label(outcome),
        "tone": _TONES.get(outcome, "unknown"),
        "summary": wording.delivery_summary(delivery),
        "history": wording.history_lines(delivery),
    }


def _address_of(event: StoryEvent) -> dict[str, object]:
    """The fields of `_PayloadForm`."""
    facts = event.facts
    fields: dict[str, object] = {"connection": event.connection.alias}
    fields |= {"topic": facts.topic, "id": facts.id}
    if facts.offset != NOT_STORED:
        fields |= {"partition": facts.partition, "offset": facts.offset}
    elif event.state == EventState.SCHEDULED:
        fields["schedule"] = event.schedule_id
    elif event.state == EventState.PUBLISHED:
        fields["sent_at"] = round(event.time)
    if letters := [each.letter for each in event.by_handler.values() if each.letter]:
        fields["letter"] = letters[0].pk
    return fields
