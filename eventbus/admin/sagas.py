"""The pages of sagas: all of them, one's instances and kept events, and one instance."""

from collections.abc import Callable, Sequence
from typing import Any
from urllib.parse import urlencode

from django import forms
from django.contrib import messages
from django.db import DatabaseError
from django.http import Http404, HttpRequest, HttpResponse

from eventbus.admin.pages import (
    BIGGEST_NUMBER,
    PAYLOADS,
    cleaned,
    confirm,
    log_action,
    page,
    redirect,
    url,
)
from eventbus.admin.paging import numbered_page
from eventbus.admin.saga_diagram import saga_diagram
from eventbus.models import KeptEvent
from eventbus.models.sagas import MAX_KEY_LENGTH
from eventbus.operations.action_log import affected
from eventbus.operations.actions.sagas import discard_kept, retry_kept
from eventbus.operations.health import sagas as figures
from eventbus.sagas import rows
from eventbus.sagas.definition import SagaDefinition, declared_sagas
from eventbus.sagas.model import Saga
from eventbus.text import counted, first_line, printable

_MOST_AT_ONCE = 1000
_MOST_LISTED = 10
_LONGEST_VALUE = 2000


class _InstanceFilterForm(forms.Form):
    state = forms.CharField(required=False, strip=False)


class _InstanceKeyForm(forms.Form):
    key = forms.CharField(max_length=MAX_KEY_LENGTH, strip=False)


class _KeptSelectionForm(forms.Form):
    id = forms.IntegerField(required=False, min_value=1, max_value=BIGGEST_NUMBER)
    """Without it, every unmatched event is meant."""
    seen = forms.CharField(required=False)
    """The ids that the confirmation showed, so that no event goes that came after it."""


def overview(request: HttpRequest) -> HttpResponse:
    return page(request, "sagas", "Sagas", sections=list(map(_section, declared_sagas())))


def _section(saga: SagaDefinition) -> dict[str, Any]:
    """A saga may be in another database, whose outage must not hide the other sagas."""
    try:
        states, seen = figures.state_counts(saga), figures.seen_transitions(saga)
        kept = figures.kept_counts(saga)
    except DatabaseError as error:
        return {"saga": _named(saga), "error": first_line(error)}
    diagram = saga_diagram(states, seen) if seen else None
    return {"saga": _named(saga), "states": states, "kept": kept, "diagram": diagram}


def instances(request: HttpRequest, name: str) -> HttpResponse:
    saga, state = _saga_or_404(name), cleaned(_InstanceFilterForm(request.GET))["state"]
    found = figures.instances(saga).only(*(field.name for field in Saga._meta.fields))
    if state:
        found = found.filter(state=state).order_by("state_is_final", "state_entered_at")
    else:
        found = found.order_by("-pk")
    listed = numbered_page(request, found, order="longest there first" if state else "newest first")
    context = {"saga": _named(saga), "states": saga.states, "state": state, "page": listed}
    return page(request, "saga_instances", saga.model.__name__, **context)


def kept(request: HttpRequest, name: str) -> HttpResponse:
    saga = _saga_or_404(name)
    listed = numbered_page(request, figures.all_kept(saga).defer("document"), order="oldest first")
    return page(
        request,
        "saga_kept",
        "Early events",
        saga=_named(saga),
        page=listed,
        counts=figures.kept_counts(saga),
        unmatched_before=figures.unmatched_before(saga),
    )


def instance(request: HttpRequest, name: str) -> HttpResponse:
    saga, key = _saga_or_404(name), cleaned(_InstanceKeyForm(request.GET))["key"]
    found = figures.instances(saga).filter(key=key).first()
    history = numbered_page(request, rows.history(saga, key), order="oldest first")
    early = numbered_page(request, rows.kept_events(saga, key), parameter="early", size=20)
    context: dict[str, Any] = {"saga": _named(saga), "instance": found, "key": key}
    if request.user.has_perm(PAYLOADS):
        context["fields"] = [] if found is None else _own_fields(found)
        shown: list[Any] = [*history.rows, *early.rows]
        for row in shown:
            row.text = row.data and _shown(bytes(row.data).decode(errors="backslashreplace"))
    context |= {"history": history, "page": early}
    context["unmatched_before"] = figures.unmatched_before(saga)
    return page(request, "saga_instance", key, **context)


def _own_fields(found: Saga) -> list[tuple[str, str]]:
    inherited = {field.name for field in Saga._meta.fields}
    return [
        (field.attname, _shown(str(field.value_from_object(found))))
        for field in found._meta.concrete_fields
        if field.name not in inherited and not field.auto_created
    ]


def _shown(text: str) -> str:
    return printable(text, _LONGEST_VALUE)


def discard(request: HttpRequest, name: str) -> HttpResponse:
    text = "The saga will never get what you discard, even if it reaches a state that wants it."
    return _act(request, name, discard_kept, "Discard", "Discarded", text)


def retry(request: HttpRequest, name: str) -> HttpResponse:
    text = "The saga's subscriber will offer it again, with a new round of attempts."
    return _act(request, name, retry_kept, "Retry", "Retried", text)


def _act(
    request: HttpRequest,
    name: str,
    act: Callable[[SagaDefinition, str, int], KeptEvent | None],
    verb: str,
    past: str,
    text: str,
) -> HttpResponse:
    saga, back = _saga_or_404(name), url(request, "saga_kept", name)
    only = cleaned(_KeptSelectionForm(request.GET))["id"]
    selected = figures.all_kept(saga).defer("document")
    selected = selected.filter(pk=only) if only else selected.filter(figures.is_unmatched(saga))
    chosen = list(selected[:_MOST_AT_ONCE])
    if only and chosen:
        back = f"{url(request, 'saga_instance', name)}?{urlencode({'key': chosen[0].key})}"
    if chosen and request.method != "POST":
        title = f"{verb} {counted(len(chosen), 'early event')}?"
        items = [(row.key, row.event_type, row.error) for row in chosen[:_MOST_LISTED]]
        fields = {"seen": " ".join(str(row.pk) for row in chosen)}
        more = {"items": items, "unshown": len(chosen) - len(items), "fields": fields}
        return confirm(request, title, text, verb, saga.model.__name__, back, **more)
    seen = set(cleaned(_KeptSelectionForm(request.POST))["seen"].split())
    done, busy = [], 0
    for row in chosen:
        try:
            if (only or str(row.pk) in seen) and act(saga, row.key, row.pk):
                done.append(row)
        except rows.SagaLocked:
            busy += 1
    summary = f"{past} {counted(len(done), 'early event')} of {saga.name}"
    if done:
        _log(request, summary, saga, done)
    if busy:
        message = f"{summary}. A step has locked the saga of {busy:,} more: try again."
        return redirect(request, back, message, messages.WARNING)
    if not done:
        return redirect(request, back, "No such event is kept any more.", messages.WARNING)
    return redirect(request, back, f"{summary}.")


def _log(
    request: HttpRequest, summary: str, saga: SagaDefinition, done: Sequence[KeptEvent]
) -> None:
    keys = list(dict.fromkeys(row.key for row in done))
    details = f"Keys: {', '.join(keys[:_MOST_LISTED])}{', ...' if keys[_MOST_LISTED:] else '.'}"
    events = [affected(row.aggregate_id, row.event_id, row.event_type) for row in done]
    log_action(request, summary, details, saga.name, connection=saga.connection, events=events)


def _named(saga: SagaDefinition) -> dict[str, Any]:
    """For templates, which would call a model's class."""
    model = saga.model
    return {"name": saga.name, "title": model.__name__, "unmatched_after": model.unmatched_after}


def _saga_or_404(name: str) -> SagaDefinition:
    for saga in declared_sagas():
        if saga.name == name:
            return saga
    raise Http404("No saga has that name.")
