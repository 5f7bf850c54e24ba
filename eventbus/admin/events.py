"""A topic's recent events."""

import time
from typing import Any

from django import forms
from django.core import signing
from django.http import Http404, HttpRequest, HttpResponse

from eventbus.admin.pages import BIGGEST_NUMBER, cleaned, page
from eventbus.admin.paging import ROWS_A_PAGE, cursor_page
from eventbus.brokers.base import BrokerError, BrokerUnavailable
from eventbus.conf import aliases
from eventbus.operations.actions.controls import HIGHEST_PARTITION
from eventbus.operations.actions.events import (
    SearchResult,
    at_offset,
    recent,
    source_named,
    sources,
)
from eventbus.operations.health.subscribers import OperationRefused
from eventbus.text import counted

_TIMEOUT = 2.2
_LONGER_TIMEOUT = 15.0
_SALT = "eventbus.events"


class _EventSearchForm(forms.Form):
    source = forms.CharField(required=False)
    """"ALIAS:TOPIC", or just a topic."""
    q = forms.CharField(required=False)
    partition = forms.IntegerField(required=False, min_value=0, max_value=HIGHEST_PARTITION)
    offset = forms.IntegerField(required=False, min_value=0, max_value=BIGGEST_NUMBER - 1)
    below = forms.CharField(required=False)
    longer = forms.BooleanField(required=False)

    def clean_below(self) -> dict[int, int] | None:
        if not (cursor := self.cleaned_data["below"]):
            return None
        try:
            return dict(enumerate(signing.loads(cursor, salt=_SALT)))
        except signing.BadSignature:
            raise forms.ValidationError("This link is damaged. Search again.") from None


def events(request: HttpRequest) -> HttpResponse:
    data, known = cleaned(_EventSearchForm(request.GET)), sources()
    alias, _, topic = data["source"].rpartition(":")
    if alias and alias not in aliases():
        raise Http404(f'EVENTBUS has no connection "{alias}".')
    is_lookup = data["partition"] is not None and data["offset"] is not None
    timeout = _LONGER_TIMEOUT if data["longer"] else _TIMEOUT
    deadline = time.monotonic() + timeout
    source = result = error = None
    try:
        source = source_named(topic, alias or None) if topic else next(iter(known), None)
        if source and is_lookup:
            result = SearchResult(at_offset(source, data["partition"], data["offset"], timeout), 1)
        elif source:
            result = recent(source, ROWS_A_PAGE, data["q"] or None, timeout, data["below"])
    except (BrokerError, OperationRefused) as failure:
        error = str(failure)
        # So short a silence does not tell a broker that is down from a host that is busy.
        is_silence = isinstance(failure, BrokerUnavailable) and time.monotonic() >= deadline
        if is_silence and not data["longer"]:
            result, error = SearchResult([], 0, ran_out_of_time=True), None
    context = {}
    if result is not None and not is_lookup:
        context = _paging(request, result, is_first=data["below"] is None)
    return page(
        request,
        "events",
        "Events",
        sources=known,
        several_connections=len({each.connection for each in known}) > 1,
        source=source,
        q=data["q"],
        is_lookup=is_lookup,
        result=result,
        error=error,
        longer_timeout=_LONGER_TIMEOUT,
        **context,
    )


def _paging(request: HttpRequest, result: SearchResult, *, is_first: bool) -> dict[str, Any]:
    cursor, summary = None, ""
    if result.rest:
        ends = [result.rest.get(number, 0) for number in range(max(result.rest) + 1)]
        cursor = signing.dumps(ends, salt=_SALT, compress=True)
    if result.searched:
        which = "all" if result.complete else "the last"
        if not is_first:
            which = "another"
        summary = f"Newest first, from {which} {counted(result.searched, 'record')}."
    label = "Older" if len(result.events) >= ROWS_A_PAGE else "Search further back"
    listed = cursor_page(
        request, result.events, "below", cursor, summary=summary, labels=("Newest", label)
    )
    # Records that were searched in vain need not be read again.
    go_on_below = cursor if not result.events and cursor else request.GET.get("below")
    return {"listed": listed, "is_first": is_first, "go_on_below": go_on_below}
