"""A topic's recent events."""

from django import forms
from django.http import HttpRequest, HttpResponse

from eventbus.admin.pages import BIGGEST_NUMBER, cleaned, page
from eventbus.brokers.base import BrokerError
from eventbus.operations.actions.events import (
    SearchResult,
    at_offset,
    recent,
    source_named,
    sources,
)
from eventbus.operations.health.subscribers import OperationRefused

_MOST_SHOWN = 50
_TIMEOUT = 2.2


class _EventSearchForm(forms.Form):
    source = forms.CharField(required=False)
    """"ALIAS:TOPIC", or just a topic."""
    q = forms.CharField(required=False)
    partition = forms.IntegerField(required=False, min_value=0)
    offset = forms.IntegerField(required=False, min_value=0, max_value=BIGGEST_NUMBER - 1)


def events(request: HttpRequest) -> HttpResponse:
    data, known = cleaned(_EventSearchForm(request.GET)), sources()
    alias, _, topic = data["source"].rpartition(":")
    is_lookup = data["partition"] is not None and data["offset"] is not None
    source = result = error = None
    try:
        source = source_named(topic, alias or None) if topic else next(iter(known), None)
        if source and is_lookup:
            found = at_offset(source, data["partition"], data["offset"], _TIMEOUT)
            result = SearchResult(found[:_MOST_SHOWN], 1, True, [])
        elif source:
            result = recent(source, _MOST_SHOWN, data["q"] or None, _TIMEOUT)
    except (BrokerError, OperationRefused) as failure:
        error = str(failure)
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
    )
